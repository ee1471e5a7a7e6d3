"""MCP's HTTP+SSE transport: requests are POSTed to an endpoint, and their replies come on the GET stream."""

import asyncio
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from mcp_types import INTERNAL_ERROR

from npamp_guard.core.calls import Verdict
from npamp_guard.core.errors import TransportFailure
from npamp_guard.core.messages import Request, Response
from npamp_guard.engine.conversation import Conversation
from npamp_guard.engine.relay import EventRelay
from npamp_guard.formats import sse, strict_json
from npamp_guard.protocols.jsonrpc import REFUSED, RpcErrors

type Endpoint = tuple[str, int, str]

ACCEPTED = Response(202, ((b"content-length", b"0"),))
MAX_TARGET_CHARS = 8192


def endpoint_of(request: Request, target: str | None = None) -> Endpoint:
    return request.host, request.port, unquote(target or request.target)


@dataclass(frozen=True, slots=True)
class LegacyVoice:
    """Accepts the POST and answers on the stream: any other status ends the client's session."""

    stream: "ListeningStream"
    rpc: RpcErrors

    def refusal(self, verdict: Verdict) -> Response:
        return ACCEPTED if self._say(REFUSED, verdict.explanation) else self.rpc.refusal(verdict)

    def failure(self, failure: TransportFailure) -> Response:
        return ACCEPTED if self._say(INTERNAL_ERROR, failure.explanation) else self.rpc.failure(failure)

    def interruption(self, message: str) -> bytes | None:
        return None

    def _say(self, code: int, text: str) -> bool:
        answer = self.rpc.answer(code, text)
        return answer is not None and self.stream.say(answer)


class ListeningStream:
    """The watcher of a GET's event stream. An `endpoint` event shows it to be a legacy MCP session."""

    def __init__(
        self,
        request: Request,
        conversation: Conversation,
        relay: EventRelay,
        sessions: "dict[Endpoint, ListeningStream]",
    ) -> None:
        self.conversation = conversation
        self.rewrites = conversation.rewrites
        self.target: str | None = None  # where messages for this session are POSTed
        self.held: set[asyncio.Task[Response]] = (
            set()
        )  # calls that were answered with 202 and wait for a person
        self._request = request
        self._relay = relay
        self._sessions = sessions

    def say(self, answer: Any) -> bool:
        return self._relay.inject(sse.encode(strict_json.dumps(answer), b"message"))

    def close(self) -> None:
        if self.target is not None and self._sessions.get(endpoint_of(self._request, self.target)) is self:
            del self._sessions[endpoint_of(self._request, self.target)]
        for task in self.held:
            task.cancel()

    async def event(self, event: sse.Event) -> bytes:
        if self.target is None and b"endpoint" in event.raw and event.name == b"endpoint":
            self._open_session((event.data or b"").decode("latin-1").strip())
        return await self.conversation.event(event)

    async def finish(self) -> bytes:
        return b""

    def _open_session(self, reference: str) -> None:
        # Only the path counts: in reverse mode, server and client know the origin by different names.
        url = urlsplit(urljoin(self._request.url, reference[:MAX_TARGET_CHARS]))
        self.target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        self._sessions[endpoint_of(self._request, self.target)] = self
