"""One request to a model, and its reply on the way through the API's gate."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec import Struct

from npamp_guard.core.adapter import ErrorFormat, Frame, Inspector, ParsedRequest, Splitter, StreamInspector
from npamp_guard.core.calls import Call, Origin, Outcome, TraceFacts, Usage, denial
from npamp_guard.core.context import OpenCall
from npamp_guard.core.copying import replace
from npamp_guard.core.errors import Refused
from npamp_guard.core.messages import Request, Response
from npamp_guard.formats import sigv4
from npamp_guard.protocols.http import disguises
from npamp_guard.protocols.http.events import EventExchange
from npamp_guard.protocols.models.checker import ToolCallChecker
from npamp_guard.protocols.models.gate import Gate
from npamp_guard.protocols.models.limits import SILENCE_SECONDS
from npamp_guard.protocols.models.prompt import JsonPrompt
from npamp_guard.protocols.models.shapes import UnreadableReply


class ModelApi(Struct, frozen=True):
    name: str  # the method of its calls
    prompt: type[JsonPrompt]
    gate: type[Gate[Any]]

    def parsed(
        self,
        request: Request,
        call: Call,
        document: Any,
        errors: ErrorFormat,
        *,
        stored_as: str | None = None,
        **settings: Any,
    ) -> ParsedRequest:
        """`stored_as` is the id of the history that the URL names. `settings` add to the gate's."""
        prompt = self.prompt(document, stored_as)
        call = replace(call, conversation=prompt.conversation_keys)
        exchange = ModelExchange(request, errors, self.gate, prompt.tool_names, prompt.settings | settings)
        return ParsedRequest(call.protocol, (call,), exchange, document, prompt=prompt)


def with_prompt(parsed: ParsedRequest, prompt: JsonPrompt) -> ParsedRequest:
    """For a request that holds a conversation and gets no calls back, such as one to count its tokens."""
    calls = tuple(replace(call, conversation=prompt.conversation_keys) for call in parsed.calls)
    return replace(parsed, calls=calls, prompt=prompt)


class ModelExchange(EventExchange):
    def __init__(
        self,
        request: Request,
        errors: ErrorFormat,
        gate: type[Gate[Any]],
        offered: frozenset[str],
        settings: Any,
    ) -> None:
        super().__init__(request, errors)
        self._gate = gate
        self._settings = settings
        self._offered = offered
        self._is_signed = sigv4.signs_body(request)

    def trace_facts(self, call: Call) -> TraceFacts:
        return TraceFacts(streaming=self._settings.get("stream") is True)

    def takes_events(self) -> bool:
        has_error_events = self.errors.interruption("") is not None
        return (self._settings.get("stream") is True and has_error_events) or super().takes_events()

    async def inspector(self, head: Response, calls: Sequence[OpenCall]) -> Inspector:
        (call,) = calls
        checker = ToolCallChecker(call.turn, self._offered, is_signed=self._is_signed)
        gate = self._gate(checker, call.limits.body_bytes, self._settings)
        reply = _Reply(call, gate)
        if disguises.declares_foreign_charset(head.headers):
            await reply.refuse("its declared charset is not UTF-8")
        return (
            _StreamedReply(reply, gate, self.errors, rewrites=call.may_edit) if gate.streams(head) else reply
        )


class _Reply:
    def __init__(self, call: OpenCall, gate: Gate[Any]) -> None:
        self._call = call
        self._gate = gate
        self._usage: Usage | None = None
        self._given_up = False

    async def whole(self, body: bytes) -> bytes:
        released = await self.through(self._gate.unstreamed, body, body)
        await self.close()
        return released

    async def through[T](self, step: Callable[[T], Awaitable[bytes]], part: T, raw: bytes) -> bytes:
        if self._given_up:
            return raw
        try:
            released = await step(part)
        except UnreadableReply as problem:
            await self.refuse(str(problem))
            return raw
        if self._gate.usage is not self._usage:
            self._usage = self._gate.usage
            await self._call.turn.report_usage(self._usage)  # before the app can start its next turn
        if self._gate.ended:  # at which a client may hang up
            await self._call.turn.save()
        return released if self._call.may_edit else raw

    async def close(self) -> None:
        await self._call.turn.save()
        if self._usage is None:
            await self._call.turn.report_usage(None)

    async def refuse(self, problem: str) -> None:
        """Raises `Refused`, unless the guard only observes."""
        self._given_up = True
        reason = f"The reply could ask for a tool, and cannot be judged: {problem}."
        verdict = denial(
            "guard.unreadable_reply", reason, "The model's server must answer in a standard form."
        )
        if await self._call.check(replace(self._call.call, method="reply", origin=Origin.MODEL), verdict):
            self._call.end(Outcome.FAILED, error=verdict.rule)
            raise Refused(verdict)


class _StreamedReply[F: Frame](StreamInspector[F]):
    def __init__(self, reply: _Reply, gate: Gate[F], errors: ErrorFormat, *, rewrites: bool) -> None:
        self.rewrites = rewrites
        self.keep_alive = gate.keep_alive
        self._reply = reply
        self._gate = gate
        self._errors = errors
        self._silent_since: float | None = None

    @property
    def ended(self) -> bool:
        return self._gate.ended

    def splitter(self, limit: int) -> Splitter[F]:
        return self._gate.splitter(limit)

    def interruption(self, message: str) -> bytes | None:
        return self._gate.interruption(self._errors, message)

    async def frame(self, frame: F) -> bytes:
        if released := await self._reply.through(self._gate.frame, frame, frame.raw):
            self._silent_since = None
            return released
        # A model can take minutes to write one call, and a client that hears nothing gives up.
        now = time.monotonic()
        self._silent_since = self._silent_since or now
        if now - self._silent_since < SILENCE_SECONDS:
            return b""
        self._silent_since = now
        return self.keep_alive

    async def finish(self) -> bytes:
        released = await self._reply.through(lambda _: self._gate.finish(), None, b"")
        await self._reply.close()
        return released
