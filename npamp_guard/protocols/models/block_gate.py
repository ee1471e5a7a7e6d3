"""The gate for a stream of numbered blocks, in which a call starts, gets its arguments in parts, and stops.

From a call's start, every event waits in its order until no call is open.
"""

import json
from abc import abstractmethod
from typing import Any

from msgspec import Struct, field

from npamp_guard.core.copying import replace
from npamp_guard.core.prompt import ToolCall
from npamp_guard.formats import strict_json
from npamp_guard.protocols.models.backlog import Backlog, Held
from npamp_guard.protocols.models.call_site import CallSite
from npamp_guard.protocols.models.checker import (
    ToolCallChecker,
    contradicts,
    disputed,
    function_call,
    require_few,
    same_call,
)
from npamp_guard.protocols.models.json_gate import Body, JsonGate
from npamp_guard.protocols.models.shapes import UnreadableReply


class Draft(Struct, eq=False):
    """A call that the app would run, as far as it has come."""

    index: int
    site: CallSite
    start: Held
    id_is_taken: bool  # clients that join parts by id would add this call's to another
    parts: list[str] = field(default_factory=list)
    events: list[Held] = field(default_factory=list)  # of the parts
    following: list[str] = field(default_factory=list)  # all parts from its start to the next call's

    def call(self) -> ToolCall:
        call = opening = self.site.read()
        text, initial = "".join(self.parts), self.site.arguments
        prefix = initial if isinstance(initial, str) else ""
        if text:
            call = function_call(call.id, call.name, prefix + text)
        # Some clients drop what came with the start, and some add each part to the call that started last.
        following = "".join(self.following)
        rivals = {text, following, prefix + following} - {prefix + text}
        starts_otherwise = isinstance(initial, dict) and initial and not same_call(opening, call)
        if self.id_is_taken or starts_otherwise or any(contradicts(rival, call) for rival in rivals):
            call = disputed(call)
        return replace(call, id="") if self.id_is_taken else call


class BlockGate(JsonGate):
    def __init__(self, checker: ToolCallChecker, limit: int, settings: Any) -> None:
        super().__init__(checker, limit, settings)
        self._backlog = Backlog(limit)
        self._drafts: list[Draft] = []
        self._open: dict[int, Draft | None] = {}  # by index; None for a call that the provider runs
        self._latest: Draft | None = None
        self._ids: set[str] = set()
        self._started = 0
        self._events_are_named: bool | None = None

    async def finish(self) -> bytes:
        if self._drafts:
            raise UnreadableReply("the reply ended in the middle of a tool call")
        return await super().finish()

    @abstractmethod
    def _arguments_event(self, index: int, text: str) -> tuple[str, Body]:
        """The name and body of an event that brings a part."""

    def _pass(self, raw: bytes) -> bytes:
        return self._backlog.follow(raw)

    def _require_kind(self, kind: str, name: str, body: Body) -> None:
        """Clients skip an event by its name or by its `type`, and must not skip only some parts of a call."""
        if self._events_are_named is None:
            self._events_are_named = bool(name)
        if body.get("type") != kind or name != (kind if self._events_are_named else ""):
            raise UnreadableReply("the reply has an event whose name or type does not fit its content")

    def _start(self, index: int, site: CallSite, raw: bytes, body: Body) -> Draft:
        call_id = site.read().id
        id_is_taken = call_id in self._ids or (not call_id and bool(self._ids))
        draft = Draft(index, site, self._backlog.pin(raw, body), id_is_taken)
        self._drafts.append(draft)
        self._occupy(index, call_id, draft)
        return draft

    def _start_hosted(self, index: int, call_id: str) -> None:
        if call_id in self._ids:
            raise UnreadableReply("the reply gives one id to two tool calls")
        self._occupy(index, call_id, None)

    def _occupy(self, index: int, call_id: str, draft: Draft | None) -> None:
        if index in self._open:
            raise UnreadableReply("the reply starts a tool call inside another")
        self._started += 1
        require_few(self._started)
        self._ids.add(call_id)
        self._open[index] = self._latest = draft

    def _extend(self, index: int, text: str, raw: bytes) -> bytes | None:
        if index not in self._open:
            raise UnreadableReply("the reply has arguments that belong to no tool call")
        if self._latest is not None:
            self._latest.following.append(text)
        if (draft := self._open[index]) is None:
            return None
        draft.parts.append(text)
        draft.events.append(self._backlog.pin(raw, {}))
        return b""

    async def _stop(self, index: int, raw: bytes) -> bytes | None:
        self._open.pop(index, None)
        return None if self._open else await self._settle() + raw

    async def _end(self, raw: bytes) -> bytes:
        self._open.clear()
        self.ended = True
        return await self._settle() + raw

    def _fail(self, raw: bytes) -> bytes:
        """The server's own error. Its unfinished calls are dropped."""
        self._open.clear()
        self._drafts, self._latest, self.ended = [], None, True
        self._backlog.release()
        return raw

    async def _settle(self) -> bytes:
        drafts, self._drafts, self._latest = self._drafts, [], None
        calls = {draft: draft.call() for draft in drafts}
        refusals = {draft: await self._checker.check(call) for draft, call in calls.items()}
        restates = any(refusal and refusal.arguments for refusal in refusals.values())
        for draft, refusal in refusals.items():
            # Moving one call's parts changes what follows the start of a call that they were mixed with.
            must_restate = restates and (refusal is not None or draft.following != draft.parts)
            if refusal is not None:
                draft.site.rename(refusal, calls[draft])
            if must_restate:
                draft.site.clear_arguments()
            if refusal is not None or must_restate:
                draft.start.raw = self._framing.edited(draft.start.raw, draft.start.body)
            if must_restate:
                self._restate(draft, refusal.arguments if refusal else calls[draft].arguments)
        return self._backlog.release()

    def _restate(self, draft: Draft, arguments: Any) -> None:
        """Replace a call's parts by one, straight after its start."""
        name, body = self._arguments_event(draft.index, json.dumps(arguments))
        is_named = self._events_are_named is not False
        draft.start.raw += self._framing.wrap(name if is_named else "", strict_json.dumps(body)) or b""
        for held in draft.events:
            held.raw = b""
