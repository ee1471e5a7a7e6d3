"""Chat Completions' tool calls, put together from their fragments."""

from collections.abc import Callable, Hashable, Iterator
from itertools import groupby
from typing import Any

from msgspec import Struct, field

from npamp_guard.core.prompt import ToolCall
from npamp_guard.protocols.models.backlog import Held
from npamp_guard.protocols.models.checker import (
    arguments_text,
    contradicts,
    disputed,
    function_call,
    require_few,
)
from npamp_guard.protocols.models.shapes import UnreadableReply, array, members, position, string

LEGACY = "function_call"  # the form before `tool_calls`: one call a message, with no id


def legacy_id(name: str) -> str:
    return f"{LEGACY}:{name}"


class Fragment(Struct):
    """One entry of `tool_calls`. In a reply that is not streamed, it is the whole call."""

    choice: int | None
    index: int | str | None
    id: str
    name: str
    text: str
    is_custom: bool
    entry: dict[str, Any]  # where the id is
    payload: dict[str, Any]  # where the name is
    event: Held | None = None


def fragments_of(message: Any, choice: int | None) -> Iterator[Fragment]:
    message = members(message, "tool_calls", LEGACY)
    for entry in array(message.get("tool_calls")):
        entry = members(entry, "index", "id", "type", "function", "custom")
        function = members(entry.get("function"), "name", "arguments")
        custom = members(entry.get("custom"), "name", "input")
        # Some servers fill in the members of both kinds, and leave those of the wrong one empty.
        if function and custom:
            if any(function.values()) and any(custom.values()):
                raise UnreadableReply("the reply has a tool call of two kinds")
            function, custom = ({}, custom) if any(custom.values()) else (function, {})
        payload = function or custom
        if not payload and entry.get("type") not in (None, "", "function", "custom"):
            raise UnreadableReply("the reply has a tool call of an unknown kind")
        text = string(custom.get("input")) if custom else arguments_text(function.get("arguments"))
        index, name = position(entry.get("index")), string(payload.get("name"))
        yield Fragment(choice, index, string(entry.get("id")), name, text, bool(custom), entry, payload)
    if legacy := members(message.get(LEGACY), "name", "arguments"):
        text = arguments_text(legacy.get("arguments"))
        yield Fragment(choice, LEGACY, "", string(legacy.get("name")), text, False, {}, legacy)


class Draft(Struct, eq=False):
    """The fragments of one call."""

    fragments: list[Fragment] = field(default_factory=list)
    id: str = ""

    @property
    def has_split_name(self) -> bool:
        # Some servers repeat the name in each fragment.
        return len({fragment.name for fragment in self.fragments if fragment.name}) > 1

    def call(self) -> ToolCall | None:
        names = [fragment.name for fragment in self.fragments if fragment.name]
        text = "".join(fragment.text for fragment in self.fragments)
        if not names:
            if text:
                raise UnreadableReply("the reply has arguments that belong to no tool call")
            return None
        name = "".join(names) if self.has_split_name else names[0]
        kinds = {fragment.is_custom for fragment in self.fragments if fragment.name or fragment.text}
        if True in kinds:
            call = ToolCall(self.id, name, {"input": text})
            return disputed(call) if False in kinds else call
        return function_call(legacy_id(name) if self.fragments[0].index == LEGACY else self.id, name, text)

    def rename(self, name: str, call_id: str) -> None:
        """Say the name once, so that it does not matter whether a client takes the first or joins them."""
        first, *others = (fragment for fragment in self.fragments if fragment.name)
        first.payload["name"] = name
        if call_id and not self.id:
            first.entry["id"] = call_id
        for fragment in others:
            del fragment.payload["name"]


class Assembly:
    """Sorts a stream's fragments into calls, and finds the calls that some client would sort otherwise."""

    def __init__(self) -> None:
        self._drafts: list[Draft] = []
        self._owners: list[tuple[Fragment, Draft]] = []
        self._latest: dict[Hashable, Draft] = {}

    def add(self, fragment: Fragment) -> None:
        place, named = (fragment.choice, fragment.index), (fragment.choice, fragment.index, fragment.id)
        draft = self._latest.get(named) or self._latest.get(place)
        # Some servers give every call the same index, or none.
        if draft is None or (fragment.name and fragment.id and draft.id not in ("", fragment.id)):
            draft = Draft()
            self._drafts.append(draft)
            require_few(len(self._drafts))
        if fragment.id and not draft.id:
            draft.id = fragment.id
            self._latest[named] = draft
            self._latest[fragment.choice, None, fragment.id] = draft
        self._latest[place] = draft
        if fragment.index != LEGACY:  # a fragment with no index goes on with the latest call
            self._latest[fragment.choice, None] = draft
        draft.fragments.append(fragment)
        self._owners.append((fragment, draft))

    def calls(self) -> dict[Draft, ToolCall]:
        calls = {draft: call for draft in self._drafts if (call := draft.call())}
        if len(self._drafts) > 1 or len({fragment.index for fragment, _ in self._owners}) > 1:
            # A denied call that has no id will get one, which ends the call before it for some clients.
            may_end_early = not all(call.id for call in calls.values())
            for group in self._rival_groups():
                owner = next((draft for fragment, draft in group if fragment.name), None)
                if owner is None or [fragment for fragment, _ in group] == owner.fragments:
                    continue
                text = "".join(fragment.text for fragment, _ in group)
                if contradicts(text, calls[owner], or_its_start=may_end_early):
                    calls[owner] = disputed(calls[owner])
        return calls

    def _rival_groups(self) -> Iterator[list[tuple[Fragment, Draft]]]:
        """Clients go by the index alone, by the id alone, or add to the last call until the id changes."""
        keys: tuple[Callable[[Fragment], Hashable], ...] = (
            lambda fragment: (fragment.choice, fragment.index),
            lambda fragment: (fragment.choice, fragment.index or 0),  # as a typed language reads none
            _running_id(),
        )
        for key in keys:
            groups: dict[Hashable, list[tuple[Fragment, Draft]]] = {}
            for fragment, draft in self._owners:
                groups.setdefault(key(fragment), []).append((fragment, draft))
            yield from groups.values()
        running_id = _running_id()
        for _, run in groupby(self._owners, lambda owned: running_id(owned[0])):
            yield list(run)


def _running_id() -> Callable[[Fragment], Hashable]:
    """Gives each fragment its own id, or else the last one seen."""
    latest = ""

    def of(fragment: Fragment) -> str:
        nonlocal latest
        latest = fragment.id or latest
        return latest

    return of
