"""The console's page, and the JSON that it polls. These routes are internal, and may change."""

import secrets
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib import resources

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from npamp_guard.console.access import Access
from npamp_guard.console.limits import MAX_TOOLS_SHOWN, MAX_WAITING_SHOWN
from npamp_guard.console.recent import Recent
from npamp_guard.console.server import Running, serve
from npamp_guard.evidence import Evidence
from npamp_guard.formats.strict_json import dumps
from npamp_guard.policy import mask_secrets
from npamp_guard.settings.model import Console, Settings
from npamp_guard.state import Answer, Catalogue, StateUnavailable, Store, WaitingRoom, operator_name
from npamp_guard.tunnel import PeerStatus

# The same for everyone, and so served without a token.
_FILES = {
    "/": ("index.html", "text/html"),
    "/console.css": ("console.css", "text/css"),
    "/console.js": ("console.js", "text/javascript"),
    "/views.js": ("views.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}


async def start_console(
    settings: Settings, store: Store, evidence: Evidence, peers: Callable[[], list[PeerStatus]]
) -> Running:
    api = _Api(settings, store, evidence, peers)
    routes = [
        *(Route(path, _file) for path in _FILES),
        Route("/api/now", api.now),
        Route("/api/waterfall", api.waterfall),
        Route("/api/tools", api.tools),
        Route("/api/tools/{change}/accept", api.accept, methods=["POST"]),
        Route("/api/approvals/{id}/approve", api.answer, methods=["POST"]),
        Route("/api/approvals/{id}/deny", api.answer, methods=["POST"]),
    ]
    app = Starlette(routes=routes, exception_handlers={StateUnavailable: _state_unavailable})
    token = secrets.token_urlsafe(32)  # only ever in memory, and in the line that the guard prints
    address = (settings.console or Console()).listen
    # A browser sends a fragment to no server, and puts it in no Referer.
    return serve(
        Access(app, token, frozenset(_FILES)), address, what="the console", fragment=f"#token={token}"
    )


def _json(value: object, status: int = 200) -> Response:
    return Response(dumps(value), status, media_type="application/json")  # ASCII: a lone surrogate survives


async def _file(request: Request) -> Response:
    name, media_type = _FILES[request.scope["path"]]
    return Response(resources.files(__package__).joinpath("page", name).read_bytes(), media_type=media_type)


async def _state_unavailable(_: Request, error: Exception) -> Response:
    return _json({"error": str(error)}, 503)


class _Api:
    def __init__(
        self, settings: Settings, store: Store, evidence: Evidence, peers: Callable[[], list[PeerStatus]]
    ) -> None:
        self._observe = settings.observe
        self._room = WaitingRoom(store)
        self._catalogue = Catalogue(store)
        self._evidence = evidence
        self._peers = peers
        self._recent = Recent()
        evidence.subscribe(self._recent.add)

    async def now(self, request: Request) -> Response:
        try:
            cursor = max(0, min(int(request.query_params.get("after", 0)), self._recent.count))
        except ValueError:
            return _json({"error": "`after` must be a number."}, 400)
        warnings = []
        if self._observe:
            warnings.append("Observing only: every call is forwarded, whatever the decision shown.")
        if not self._evidence.healthy:
            warnings.append("The audit log cannot be written, so calls are being refused.")
        try:
            waiting = await self._room.waiting()
        except StateUnavailable as error:
            waiting = []
            warnings.append(f"Waiting calls cannot be shown: {error}.")
        return _json(
            {
                "time": time.time(),
                "warnings": warnings,
                "cursor": self._recent.count,
                "records": self._recent.after(cursor),
                "waiting": [asdict(call) for call in waiting[:MAX_WAITING_SHOWN]],
                "waiting_count": len(waiting),
                "peers": [
                    asdict(replace(status, counters=dict(status.counters))) for status in self._peers()
                ],
            }
        )

    async def waterfall(self, request: Request) -> Response:
        return _json(self._recent.waterfall(request.query_params.get("run", "")))

    async def tools(self, _: Request) -> Response:
        tools = sorted(await self._catalogue.inventory(), key=lambda tool: tool.pin.changed is None)
        shown = [asdict(tool.shown(mask_secrets)) for tool in tools[:MAX_TOOLS_SHOWN]]
        return _json({"tools": shown, "count": len(tools)})

    async def accept(self, request: Request) -> Response:
        tool = await self._catalogue.accept(request.path_params["change"])
        if tool is None:
            return _json({"error": "That change is no longer waiting. The tool may have changed again."}, 409)
        self._evidence.note("tool_accepted", server=tool.server, tool=tool.name, by=operator_name("console"))
        return _json({})

    async def answer(self, request: Request) -> Response:
        answer = Answer(request.scope["path"].endswith("/approve"), operator_name("console"))
        if await self._room.answer(request.path_params["id"], answer) is None:
            return _json({"error": "That call is no longer waiting."}, 409)
        return _json({})
