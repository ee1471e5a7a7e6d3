"""One streamed call of the Responses API.

It is told up to four times: by its deltas, by their `done` event, by the finished item and by the finished
response. Clients differ in which they believe, so a call is allowed only if they agree.
"""

from msgspec import Struct, field

from npamp_guard.core.prompt import ToolCall
from npamp_guard.formats import sse, strict_json
from npamp_guard.protocols.models.backlog import Held
from npamp_guard.protocols.models.checker import arguments_text, contradicts, disputed, same_call
from npamp_guard.protocols.models.openai import items
from npamp_guard.protocols.models.openai.items import Item
from npamp_guard.protocols.models.shapes import UnreadableReply

ADDED = "response.output_item.added"
DONE = "response.output_item.done"
ARGUMENT_EVENTS = {
    items.FUNCTION: "response.function_call_arguments",
    items.CUSTOM: "response.custom_tool_call_input",
}


class Draft(Struct, eq=False):
    """All that the stream has said of one call."""

    index: int | None
    opening: Item | None = None
    closing: Item | None = None
    deltas: list[str] = field(default_factory=list)
    claims: list[Item] = field(default_factory=list)  # the events that restate all of the arguments
    events: list[Held] = field(default_factory=list)

    @property
    def may_prove_hosted(self) -> bool:
        told = [item for item in (self.opening, self.closing) if item is not None]
        return bool(told) and all(map(items.may_prove_hosted, told))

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


def retell(draft: Draft, item: Item) -> None:
    """Put a plain telling of `item` in the place of all that was said about a denied call."""
    key, stem, text = items.NAMED[item["type"]], ARGUMENT_EVENTS[item["type"]], items.text_of(item)
    first, last = draft.events[0], draft.events[-1]
    story: tuple[tuple[str, Item], ...] = (
        (ADDED, {"item": {**item, key: "", "status": "in_progress"}}),
        (f"{stem}.delta", {"item_id": item.get("id"), "delta": text}),
        (f"{stem}.done", {"item_id": item.get("id"), "name": item["name"], key: text}),
        (DONE, {"item": item}),
    )
    start, end = (held.body.get("sequence_number") for held in (first, last))
    for held in draft.events:
        held.raw = b""
    for step, (kind, details) in enumerate(story):
        number = min(start + step, end) if isinstance(start, int) and isinstance(end, int) else step
        body = {"type": kind, "sequence_number": number, "output_index": draft.index, **details}
        first.raw += sse.encode(strict_json.dumps(body), kind.encode())
