"""The gate for the Responses API."""

import re
from typing import Any

from npamp_guard.formats import json_edit, sse
from npamp_guard.protocols.models.checker import ToolCallChecker, arguments_text, require_few
from npamp_guard.protocols.models.gate import EventGate, read_usage
from npamp_guard.protocols.models.limits import MAX_CALLS_PER_REPLY
from npamp_guard.protocols.models.openai import items
from npamp_guard.protocols.models.openai.items import Item
from npamp_guard.protocols.models.openai.responses_calls import ADDED, ARGUMENT_EVENTS, DONE, Draft, retell
from npamp_guard.protocols.models.requests import string_at
from npamp_guard.protocols.models.shapes import UnreadableReply, array, members, parse, position, string

_ENDINGS = frozenset({"response.completed", "response.incomplete", "response.failed", "response.cancelled"})
_KIND_OF_ARGUMENT_EVENT = {stem: kind for kind, stem in ARGUMENT_EVENTS.items()}
_KEYS = ("type", "item", "item_id", "output_index", "response", "delta", "arguments", "input", "name")


class ResponsesGate(EventGate):
    NOTABLE = (
        re.compile(rb"_(?:call|request|item\.done)"),
        re.compile(rb'"(?:response|error)"'),
        re.compile(rb"\[done"),
    )
    CALL_MARK = re.compile(rb"_call|approval_request")

    def __init__(self, checker: ToolCallChecker, limit: int, settings: Any) -> None:
        super().__init__(checker, limit, settings)
        self._ownership = items.Ownership(settings, checker)
        self._conversation = string_at(settings, "conversation")
        self._observed: set[str] = set()  # ids of items
        self._hosted_ids: set[str] = set()  # of calls whose output the stream has given
        self._drafts: list[Draft] = []
        self._open: dict[int | None, Draft] = {}
        # What last began at each index that has no open call: the kind that the server runs, or else None.
        self._past: dict[int | None, str | None] = {}
        self._places: dict[str, int | None] = {}  # each call's index, by item id
        self._unfilled_ids: set[str] = set()  # MAF adds the deltas of a later call to one with the same id

    async def whole(self, body: bytes) -> bytes:
        response = members(parse(body), "output")
        if "output" not in response and not response.get("error") and re.search(rb'_calls?"', body):
            raise UnreadableReply("the reply has tool calls, and is not a response")
        await self._note_usage(response)
        replaced = await self._judge_output(response, streamed=False)
        await self._note_storage(response)
        return json_edit.spliced(body, response) if replaced else body

    def _may_end_here(self) -> bool:
        return not self._open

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
        is_apps = self._is_apps(item)
        if not is_apps and kind == DONE:
            self._observe(item)
        if not is_apps and item.get("type") not in items.NAMED:
            was_awaited = self._leave_to_server({items.answered_id(item)})
            return (await self._settle_if_due() if was_awaited else b"") + self._backlog.follow(event.raw)
        if kind == ADDED:
            self._make_room(item, index)
        if not is_apps:
            if kind == ADDED:
                self._remember(index, item["type"])
            return self._keep_in_place(event, body)
        if kind == ADDED:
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
        return await self._settle_if_due()

    async def _settle_if_due(self) -> bytes:
        """A call of a kind that we do not know waits for its output, or for the end of the reply."""
        if self._open or any(draft.may_prove_hosted for draft in self._drafts):
            return b""
        return await self._settle()

    def _leave_to_server(self, answered: set[str]) -> bool:
        """Drop the drafts that these outputs show to be the server's. Returns whether there were any."""
        hosted = [
            draft
            for draft in self._drafts
            if draft.may_prove_hosted and items.call_id_of(draft.item()) in answered - {""}
        ]
        for draft in hosted:
            self._drafts.remove(draft)
            if self._open.get(draft.index) is draft:
                del self._open[draft.index]
            self._hosted_ids.add(items.call_id_of(draft.item()))
            require_few(len(self._hosted_ids))
        return bool(hosted)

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
        await self._note_usage(response)
        self._leave_to_server(set(map(items.answered_id, _output(response))))
        calls = [item for item in _output(response) if self._is_apps(item)]
        self.ended = kind in _ENDINGS
        if kind == "response.created" and (self._conversation or response.get("background")):
            await self._note_storage(response)  # the server goes on, even if the app hangs up
        if not calls and not self.ended:
            return self._backlog.follow(event.raw)
        finished = {items.call_id_of(item): item for item in calls}
        for draft in self._open.values():
            if draft.opening is not None:
                draft.closing = finished.get(items.call_id_of(draft.opening))
        released = await self._settle()
        if await self._judge_output(response, streamed=True):
            event = event.with_data(json_edit.spliced(event.data or b"{}", body))
        if self.ended:
            await self._note_storage(response)
        return released + event.raw

    async def _judge_output(self, response: Item, *, streamed: bool) -> bool:
        """Returns whether an item was replaced."""
        output = _output(response)
        self._hosted_ids.update(filter(None, map(items.answered_id, output)))
        replaced = False
        for place, item in enumerate(output):
            if not self._is_apps(item):
                self._observe(item)
                continue
            call = items.call_of(item)
            if refusal := await (self._checker.recall(call) if streamed else self._checker.check(call)):
                response["output"][place] = items.stand_in(item, refusal)
                replaced = True
        return replaced

    def _is_apps(self, item: Item) -> bool:
        if not self._ownership.is_apps(item):
            return False
        return not (items.may_prove_hosted(item) and items.call_id_of(item) in self._hosted_ids)

    def _observe(self, item: Item) -> None:
        """Once, although the summary repeats it."""
        item_id = string_at(item, "id")
        if item_id not in self._observed:
            self._checker.turn.observe(items.message_of(item))
        if item_id and len(self._observed) < MAX_CALLS_PER_REPLY:
            self._observed.add(item_id)

    async def _note_storage(self, response: Item) -> None:
        own = None if response.get("store") is False else string_at(response, "id")
        # The request that fetches a background response does not name its conversation.
        later = string_at(response, "conversation", "id") if response.get("background") else None
        if ids := list(filter(None, (own, self._conversation or later))):
            await self._checker.turn.stored_as(*ids)

    async def _settle(self) -> bytes:
        for draft in self._forget_drafts():
            call = draft.call()
            if refusal := await self._checker.check(call):
                retell(draft, items.stand_in(draft.item(), refusal))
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

    def _begin(self, index: int | None) -> Draft:
        draft = self._open[index] = Draft(index)
        self._drafts.append(draft)
        require_few(len(self._drafts))
        self._remember(index, None)
        return draft

    def _remember(self, index: int | None, servers_kind: str | None) -> None:
        self._past[index] = servers_kind
        require_few(len(self._past))

    def _forget_drafts(self) -> list[Draft]:
        drafts, self._drafts, self._open = self._drafts, [], {}
        return drafts

    def _keep_in_place(self, event: sse.Event, body: Item) -> bytes:
        """Part of a call that is not the app's. Ahead of the app's calls, it might be read as theirs."""
        if not self._backlog.events:
            return event.raw
        self._backlog.pin(event.raw, body)
        return b""

    async def _note_usage(self, response: Item) -> None:
        if reply_id := string_at(response, "id"):
            await self._checker.turn.has_id(reply_id)
        if response.get("status") not in ("queued", "in_progress"):
            self.usage = read_usage(response, "input_tokens", "output_tokens") or self.usage


def _output(response: Item) -> list[Item]:
    return [items.read_item(item) for item in array(response.get("output"))]
