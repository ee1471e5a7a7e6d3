"""MCP over a WebSocket or a pair of pipes, judged message by message."""

import asyncio
import logging
from dataclasses import replace
from typing import Any

from mcp_types import PARSE_ERROR

from npamp_guard.core.calls import Call, Decision, Effect, Side, Verdict
from npamp_guard.core.errors import SocketClosed
from npamp_guard.core.messages import Socket, SocketMessage
from npamp_guard.core.streams import start_now
from npamp_guard.engine.conversation import Conversation
from npamp_guard.engine.judge import CallState, Judge, fault
from npamp_guard.engine.listing import Listings
from npamp_guard.engine.relay import as_failure
from npamp_guard.engine.rewrites import as_sent, redacted
from npamp_guard.engine.trace_context import TraceContext, lineage_of
from npamp_guard.evidence import Outcome
from npamp_guard.formats import codings, strict_json
from npamp_guard.protocols import jsonrpc, mcp, oversize
from npamp_guard.protocols.jsonrpc import REFUSED, Id, Invalid, InvalidMessageErrors, Message
from npamp_guard.protocols.recognise import ambiguity

log = logging.getLogger(__name__)

MAX_UNREAD = 16  # messages for the app, before the server is made to wait
_INTERNAL_ERROR_CLOSE = 1011


class JudgedSocket:
    """Stands in for the server's `Socket`. A refused call is answered in its place, and the session lives."""

    def __init__(
        self, judge: Judge, listings: Listings, opener: Call, lineage: TraceContext, server: Socket
    ) -> None:
        self._judge = judge
        self._listings = listings
        self._opener = replace(opener, http_method="", content=None)
        self._lineage = lineage
        self._server = server
        self._conversation = Conversation(judge, listings, opener, lineage, self._send_own)
        self._for_app: asyncio.Queue[SocketMessage | SocketClosed] = asyncio.Queue(MAX_UNREAD)
        self._closed: SocketClosed | None = None
        self._held: dict[asyncio.Task[None], list[Id | None]] = {}
        self._listener = start_now(self._listen())

    async def receive(self) -> SocketMessage:
        if self._closed is not None and self._for_app.empty():
            raise self._closed
        message = await self._for_app.get()
        if isinstance(message, SocketClosed):
            self._closed = message
            raise message
        return message

    async def send(self, message: SocketMessage) -> None:
        bridged = self._judge.side is Side.EGRESS
        plain = replace(self._opener, claimed=message.label, unlabeled=bridged and message.label is None)
        if message.oversize:
            return await self._refuse_oversize(plain, message)
        document, members = None, []
        try:
            document = strict_json.loads(message.data)
            members = jsonrpc.messages_in(document, self._judge.limits.batch_calls)
            calls = [await self._label(mcp.describe(member, plain)) for member in members]
        except ValueError as problem:
            return await self._refuse_unreadable(plain, problem)
        except Exception as error:
            cases = [
                self._judge.open(mcp.describe(member, plain), self._lineage, fault(error))
                for member in members
            ]
        else:
            cases = [self._judge.open(call, self._lineage_of(call)) for call in calls]
        self._withdraw_cancelled(members)
        if any(case.verdict.decision is Decision.REQUIRE_APPROVAL for case in cases):
            task = start_now(self._settle_aside(message, document, cases))
            self._held[task] = [member.get("id") for member in members]
            task.add_done_callback(self._held.pop)
        else:
            await self._settle(message, document, cases)
        return None

    def close(self, code: int = 1000, reason: str = "") -> None:
        for task in (*self._held, self._listener):
            task.cancel()
        self._conversation.end(Outcome.CANCELLED)
        self._server.close(code, reason)
        self._closed = self._closed or SocketClosed(code, reason)
        if not self._for_app.full():
            self._for_app.put_nowait(self._closed)

    def _lineage_of(self, call: Call) -> TraceContext:
        own = lineage_of(call, None)
        return own if own.parent else replace(own, parent=self._lineage.parent)

    async def _label(self, call: Call) -> Call:
        server = self._conversation.server
        return await self._judge.label(
            call, server, lambda: self._listings.once(server, id(self), call.content, self._conversation.ask)
        )

    def _withdraw_cancelled(self, members: list[Message]) -> None:
        for member in members:
            if (request_id := mcp.cancelled_id(member)) is not None:
                self._conversation.forget(request_id, Outcome.CANCELLED)
                for task, ids in self._held.items():
                    if request_id in ids:
                        task.cancel()

    async def _refuse_unreadable(self, plain: Call, problem: ValueError) -> None:
        verdict = ambiguity(problem)
        await self._record_refusal(plain, verdict)
        invalid = problem if isinstance(problem, Invalid) else Invalid(str(problem), PARSE_ERROR)
        await self._say(InvalidMessageErrors(invalid).answer(verdict.explanation))

    async def _refuse_oversize(self, plain: Call, message: SocketMessage) -> None:
        verdict = oversize.verdict(self._judge.limits.body_bytes)
        await self._record_refusal(plain, verdict)
        request = oversize.request_in(_octets(message)) or {"method": "", "id": None}
        await self._say(mcp.reply(request, REFUSED, verdict.explanation))

    async def _record_refusal(self, plain: Call, verdict: Verdict) -> None:
        call = replace(plain, method="message", effect=Effect.DESTRUCTIVE)
        await self._judge.settle([self._judge.open(call, self._lineage, verdict)])

    async def _settle_aside(self, message: SocketMessage, document: Any, cases: list[CallState]) -> None:
        try:
            await self._settle(message, document, cases)
        except SocketClosed:
            log.debug("A held call was approved after its server had gone")

    async def _settle(self, message: SocketMessage, document: Any, cases: list[CallState]) -> None:
        judge, is_batch = self._judge, isinstance(document, list)
        contents = [case.call.content for case in cases]
        errors = mcp.errors(list(contents), is_batch)

        async def redact() -> None:
            if not judge.observing:
                contents[:] = [redacted(case, case.call.content) for case in cases]

        if refusal := await judge.settle(cases, redact):
            return await self._say(errors.answer(REFUSED, refusal.explanation))
        data = message.data
        if any(case.rewrites for case in cases):
            data = strict_json.dumps(contents if is_batch else contents[0]).decode()
        for case, content in zip(cases, contents, strict=True):
            if not self._conversation.expect(case):
                judge.close(case, Outcome.OK)
            if judge.side is Side.INGRESS:
                await judge.issue_receipt(case, Side.EGRESS, as_sent(case.call, content))
        return await self._server.send(SocketMessage(data, max(case.verdict.effect for case in cases)))

    async def _say(self, answer: Any) -> None:
        if answer is not None:
            await self._for_app.put(SocketMessage(strict_json.dumps(answer).decode()))

    async def _send_own(self, message: Message) -> None:
        await self.send(SocketMessage(strict_json.dumps(message).decode(), self._own_label))

    @property
    def _own_label(self) -> Effect | None:
        return Effect.READ_ONLY if self._judge.side is Side.EGRESS else None

    async def _listen(self) -> None:
        try:
            while True:
                message = await self._server.receive()
                if message.oversize:
                    raise codings.TooLarge
                data = _octets(message)
                released = await self._conversation.whole(data)
                if released is data:
                    await self._for_app.put(message)
                elif released:
                    await self._for_app.put(SocketMessage(released.decode()))
        except SocketClosed as closed:
            ending, text = closed, "npamp-guard: the server closed the session. The call may have run."
        except Exception as error:
            text = as_failure(error, self._judge.limits.body_bytes).explanation
            ending = SocketClosed(_INTERNAL_ERROR_CLOSE, "npamp-guard withheld a message")
            self._server.close(ending.code)
        apologies = self._conversation.apologies(text)
        self._conversation.end(Outcome.FAILED)
        for apology in apologies:
            await self._say(apology)
        await self._for_app.put(ending)


def _octets(message: SocketMessage) -> bytes:
    return message.data.encode() if isinstance(message.data, str) else message.data
