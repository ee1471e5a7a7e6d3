"""The gate for the Responses API.

A streamed call is told up to four times: by its deltas, by their `done` event, by the finished item and by
the finished response. Clients differ in which they believe, so a call is allowed only if they agree.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from npamp_guard.core.prompt import ToolCall
from npamp_guard.formats import json_edit, sse, strict_json
from npamp_guard.protocols.models.backlog import Held
from npamp_guard.protocols.models.checker import (
    ToolCallChecker,
    arguments_text,
    contradicts,
    disputed,
    require_few,
    same_call,
)
from npamp_guard.protocols.models.gate import EventGate, read_usage
from npamp_guard.protocols.models.openai import items
from npamp_guard.protocols.models.openai.items import Item
from npamp_guard.protocols.models.shapes import UnreadableReply, array, members, parse, position, string

_ADDED = "response.output_item.added"
_DONE = "response.output_item.done"
_ENDINGS = frozenset({"response.completed", "response.incomplete", "response.failed", "response.cancelled"})
_ARGUMENT_EVENTS = {
    items.FUNCTION: "response.function_call_arguments",
    items.CUSTOM: "response.custom_tool_call_input",
}
_KIND_OF_ARGUMENT_EVENT = {stem: kind for kind, stem in _ARGUMENT_EVENTS.items()}
_KEYS = ("type", "item", "item_id", "output_index", "response", "delta", "arguments", "input", "name")


@dataclass(slots=True)
class _Draft:
    """All that the stream has said of one call."""

    index: int | None
    opening: Item | None = None
    closing: Item | None = None
    deltas: list[str] = field(default_factory=list)
    claims: list[Item] = field(default_factory=list)  # the events that restate all of the arguments
    events: list[Held] = field(default_factory=list)

    def item(self) -> Item:
        if self.closing is not None:
            return self.closing
        if self.opening is None:
            raise UnreadableReply("the reply has arguments that belong to no tool call")
        if (key := items.NAMED.get(self.opening["type"])) is None:
            return self.opening
        text = arguments_text(self.claims[-1].get(key)) if self.claims else "".join(self.deltas)
        return {**self.opening, key: text or items.text_of(self.opening)}

    def call(self) -> ToolCall:
        item = self.item()
        call = items.call_of(item)
        return call if self._agrees(item, call) else disputed(call)

    def _agrees(self, item: Item, call: ToolCall) -> bool:
        opening, key = self.opening or item, items.NAMED.get(item["type"])
        if any(opening.get(name) != item.get(name) for name in ("type", "name", "call_id")):
            return False
        if key is None:
            # An opening item is a sketch, unless it says otherwise. MAF acts on an approval request's.
            is_final = opening.get("status") == "completed" or item["type"] == items.APPROVAL
            return not is_final or same_call(items.call_of(opening), call)

        def tells_same(text: str) -> bool:
            return same_call(items.call_of({**item, key: text}), call)

        start, streamed = items.text_of(opening), "".join(self.deltas)
        if item["type"] == items.FUNCTION and (contradicts(start, call) or contradicts(streamed, call)):
            return False
        if self.opening and streamed and not (tells_same(streamed) or tells_same(start + streamed)):
            return False
        return all(
            claim.get("name") in (None, call.name) and tells_same(arguments_text(claim.get(key)))
            for claim in self.claims
        )


class ResponsesGate(EventGate):
    NOTABLE = (
        re.compile(rb"_(?:call|request)"),
        re.compile(rb'"(?:response|error)"'),
        re.compile(rb"\[done"),
    )

    def __init__(self, checker: ToolCallChecker, limit: int, settings: Any) -> None:
        super().__init__(checker, limit, settings)
        self._ownership = items.Ownership(settings, checker)
        self._drafts: list[_Draft] = []
        self._open: dict[int | None, _Draft] = {}
        # What last began at each index that has no open call: the kind that the server runs, or else None.
        self._past: dict[int | None, str | None] = {}
        self._places: dict[str, int | None] = {}  # each call's index, by item id
        self._unfilled_ids: set[str] = set()  # MAF adds the deltas of a later call to one with the same id

    async def whole(self, body: bytes) -> bytes:
        response = members(parse(body), "output")
        if "output" not in response and not response.get("error") and re.search(rb'_calls?"', body):
            raise UnreadableReply("the reply has tool calls, and is not a response")
        self._note_usage(response)
        return (
            json_edit.spliced(body, response) if await self._judge_output(response, streamed=False) else body
        )

    async def _read(self, event: sse.Event, body: Any) -> bytes:
        body = members(body, *_KEYS)
        kind = string(body.get("type")) or event.name.decode(errors="replace")
        stem, _, step = kind.rpartition(".")
        if body.get("response") is not None:
            return await self._read_summary(event, body, kind)
        if body.get("item") is not None:
            return await self._read_item(event, body, kind)
        if stem in _KIND_OF_ARGUMENT_EVENT:
            return self._read_arguments(event, body, _KIND_OF_ARGUMENT_EVENT[stem], step)
        if "_call" in kind and (draft := self._open.get(position(body.get("output_index")))):
            draft.events.append(self._backlog.pin(event.raw, body))  # a shell command's deltas, and the like
            return b""
        if body.get("choices"):
            raise UnreadableReply("the reply is a chat completion, not a response")
        if kind == "error" or body.get("error"):
            self.ended = True
            self._forget_drafts()
            return self._backlog.abandon() + event.raw
        if step == "delta" and "_call" not in kind:
            return self._backlog.overtake(event.raw)
        return self._backlog.follow(event.raw)

    async def _read_item(self, event: sse.Event, body: Item, kind: str) -> bytes:
        item, index = items.read_item(body["item"]), position(body.get("output_index"))
        is_apps = self._ownership.is_apps(item)
        if not is_apps and item.get("type") not in items.NAMED:
            return self._backlog.follow(event.raw)
        if kind == _ADDED:
            self._make_room(item, index)
        if not is_apps:
            if kind == _ADDED:
                self._remember(index, item["type"])
            return self._keep_in_place(event, body)
        if kind == _ADDED:
            draft = self._begin(index)
            draft.opening = item
            self._unfilled_ids.update(filter(None, [string(item.get("call_id"))]))
        else:
            draft = self._open.get(index) or self._begin(index)
            if draft.opening is None or draft.opening.get("call_id") != item.get("call_id"):
                self._require_own_id(item)
            draft.closing = item
            del self._open[index]
        draft.events.append(self._backlog.pin(event.raw, body))
        return b"" if self._open else await self._settle()

    def _read_arguments(self, event: sse.Event, body: Item, kind: str, step: str) -> bytes:
        index = position(body.get("output_index"))
        if self._places.get(string(body.get("item_id")), index) != index:
            raise UnreadableReply("the reply has arguments whose index and id name different tool calls")
        draft = self._open.get(index)
        if draft is None and index in self._past:
            renames = body.get("name") and self._ownership.is_apps({"type": kind, "name": body["name"]})
            if self._past[index] != kind or renames:
                raise UnreadableReply("the reply adds to a tool call that was complete")
            return self._keep_in_place(event, body)
        draft = draft or self._begin(index)  # a resumed stream may start in the middle of a call
        if step == "delta":
            draft.deltas.append(arguments_text(body.get("delta")))
        else:
            draft.claims.append(body)
        draft.events.append(self._backlog.pin(event.raw, body))
        return b""

    async def _read_summary(self, event: sse.Event, body: Item, kind: str) -> bytes:
        response = members(body["response"], "output")
        self._note_usage(response)
        calls = [item for item in _output(response) if self._ownership.is_apps(item)]
        self.ended = kind in _ENDINGS
        if not calls and not self.ended:
            return self._backlog.follow(event.raw)
        finished = {items.call_id_of(item): item for item in calls}
        for draft in self._open.values():
            if draft.opening is not None:
                draft.closing = finished.get(items.call_id_of(draft.opening))
        released = await self._settle()
        if await self._judge_output(response, streamed=True):
            event = event.with_data(strict_json.dumps(body))
        return released + event.raw

    async def _judge_output(self, response: Item, *, streamed: bool) -> bool:
        """Returns whether an item was replaced."""
        output = _output(response)
        answered = {string(item.get("call_id")) for item in output if _is_result(item) and not streamed}
        replaced = False
        for place, item in enumerate(output):
            if self._ownership.is_apps(item, answered=string(item.get("call_id")) in answered):
                call = items.call_of(item)
                if refusal := await (self._checker.recall(call) if streamed else self._checker.check(call)):
                    response["output"][place] = items.stand_in(item, refusal)
                    replaced = True
        return replaced

    async def _settle(self) -> bytes:
        for draft in self._forget_drafts():
            call = draft.call()
            if refusal := await self._checker.check(call):
                _retell(draft, items.stand_in(draft.item(), refusal))
            if refusal or "".join(draft.deltas).strip() or not draft.deltas:
                self._unfilled_ids.discard(call.id)
        return self._backlog.release()

    def _require_own_id(self, item: Item) -> None:
        if string(item.get("call_id")) in self._unfilled_ids:
            raise UnreadableReply("the reply gives a tool call the id of one that has no arguments yet")

    def _make_room(self, item: Item, index: int | None) -> None:
        self._require_own_id(item)
        self._open.pop(index, None)  # later deltas at this index are the new call's
        if item_id := string(item.get("id")):
            self._places[item_id] = index
            require_few(len(self._places))

    def _begin(self, index: int | None) -> _Draft:
        draft = self._open[index] = _Draft(index)
        self._drafts.append(draft)
        require_few(len(self._drafts))
        self._remember(index, None)
        return draft

    def _remember(self, index: int | None, servers_kind: str | None) -> None:
        self._past[index] = servers_kind
        require_few(len(self._past))

    def _forget_drafts(self) -> list[_Draft]:
        drafts, self._drafts, self._open = self._drafts, [], {}
        return drafts

    def _keep_in_place(self, event: sse.Event, body: Item) -> bytes:
        """Part of a call that is not the app's. Ahead of the app's calls, it might be read as theirs."""
        if not self._backlog.events:
            return event.raw
        self._backlog.pin(event.raw, body)
        return b""

    def _note_usage(self, response: Item) -> None:
        self.usage = read_usage(response, "input_tokens", "output_tokens") or self.usage


def _output(response: Item) -> list[Item]:
    return [items.read_item(item) for item in array(response.get("output"))]


def _is_result(item: Item) -> bool:
    return string(item.get("type")).endswith("_output") and bool(item.get("call_id"))


def _retell(draft: _Draft, item: Item) -> None:
    """Put a plain telling of `item` in the place of all that was said about a denied call."""
    key, stem, text = items.NAMED[item["type"]], _ARGUMENT_EVENTS[item["type"]], items.text_of(item)
    first, last = draft.events[0], draft.events[-1]
    story: tuple[tuple[str, Item], ...] = (
        (_ADDED, {"item": {**item, key: "", "status": "in_progress"}}),
        (f"{stem}.delta", {"item_id": item.get("id"), "delta": text}),
        (f"{stem}.done", {"item_id": item.get("id"), "name": item["name"], key: text}),
        (_DONE, {"item": item}),
    )
    start, end = (held.body.get("sequence_number") for held in (first, last))
    for held in draft.events:
        held.raw = b""
    for step, (kind, details) in enumerate(story):
        number = min(start + step, end) if isinstance(start, int) and isinstance(end, int) else step
        body = {"type": kind, "sequence_number": number, "output_index": draft.index, **details}
        first.raw += sse.encode(strict_json.dumps(body), kind.encode())
