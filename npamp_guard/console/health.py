"""/healthz, /readyz and /metrics. They need no token, and show no traffic."""

from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from npamp_guard.console.server import Running, serve
from npamp_guard.evidence import Evidence
from npamp_guard.settings.values import Address
from npamp_guard.state import StateUnavailable


async def start_health(address: Address, evidence: Evidence, ready: Callable[[], Awaitable[bool]]) -> Running:
    async def healthz(_: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def readyz(_: Request) -> Response:
        try:
            is_ready = evidence.healthy and await ready()
        except StateUnavailable:
            is_ready = False
        return PlainTextResponse("ready\n") if is_ready else PlainTextResponse("not ready\n", 503)

    async def metrics(_: Request) -> Response:
        return Response(evidence.prometheus(), media_type="text/plain; version=0.0.4")

    routes = [Route("/healthz", healthz), Route("/readyz", readyz), Route("/metrics", metrics)]
    return serve(Starlette(routes=routes), address, what="`health`")
