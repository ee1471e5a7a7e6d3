"""Transports on which replies come on one stream, apart from their requests: HTTP+SSE, WebSocket, stdio."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from msgspec import Struct

from npamp_guard.core.adapter import ErrorFormat
from npamp_guard.core.calls import Outcome, Verdict
from npamp_guard.core.context import OpenCall
from npamp_guard.core.errors import TransportFailure
from npamp_guard.core.messages import Request, Response
from npamp_guard.protocols.jsonrpc.messages import INTERNAL_ERROR, REFUSED, Message, RpcErrors, expects_reply
from npamp_guard.protocols.mcp.exchange import McpExchange
from npamp_guard.protocols.mcp.listing import McpServer
from npamp_guard.protocols.mcp.server_messages import ServerMessages

ACCEPTED = Response(202, ((b"content-length", b"0"),))


class McpSession:
    """`say` puts a message of the guard's own among the server's, or returns False."""

    def __init__(self, messages: ServerMessages, say: Callable[[Any], bool]) -> None:
        self.messages = messages
        self.say = say
        self._held: set[asyncio.Task[Response]] = set()

    def detach(self, answer: asyncio.Task[Response]) -> Response:
        self._held.add(answer)
        answer.add_done_callback(self._held.discard)
        return ACCEPTED

    def close(self, outcome: Outcome) -> None:
        for task in self._held:
            task.cancel()
        self.messages.end(outcome)


class _SessionErrors(Struct, frozen=True):
    """Accepts the request and answers on the stream: any other status ends the client's session."""

    session: McpSession
    rpc: RpcErrors

    def refusal(self, verdict: Verdict) -> Response:
        return ACCEPTED if self._say(REFUSED, verdict.explanation) else self.rpc.refusal(verdict)

    def failure(self, failure: TransportFailure) -> Response:
        return ACCEPTED if self._say(INTERNAL_ERROR, failure.explanation) else self.rpc.failure(failure)

    def interruption(self, message: str) -> bytes | None:
        return None

    def _say(self, code: int, text: str) -> bool:
        answer = self.rpc.answer(code, text)
        return answer is not None and self.session.say(answer)


class SessionExchange(McpExchange):
    def __init__(
        self, session: McpSession, request: Request, messages: Sequence[Message], is_batch: bool, limit: int
    ) -> None:
        self.session = self._session = session
        super().__init__(request, messages, is_batch, limit)
        self.errors: ErrorFormat = _SessionErrors(session, self._rpc_errors)

    def _server(self, meta: dict[str, Any], limit: int) -> McpServer:
        return McpServer(self._session.messages.url, meta, limit, self._session.messages.ask)

    def _scope(self) -> Hashable:
        return self._session

    def sending(self, calls: Sequence[OpenCall]) -> None:
        """Before it leaves, because the reply may come before the response."""
        for request_id in self._cancelled:
            self._session.messages.forget(request_id, Outcome.CANCELLED)
        for message, call in zip(self._rpc_errors.messages, calls, strict=True):
            if expects_reply(message):
                self._session.messages.defer(message["id"], call)
