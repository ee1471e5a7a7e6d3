"""The app's next request: give denied calls their names back, and the model the reason as their result."""

import json
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from npamp_guard.protocols.model_requests import objects, offered_names, string_at
from npamp_guard.protocols.reading import Dialect
from npamp_guard.protocols.replies import items
from npamp_guard.protocols.replies.chat_calls import LEGACY, legacy_id
from npamp_guard.protocols.replies.judging import DENIED_PREFIX
from npamp_guard.protocols.replies.results import results_for

type Entry = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Denial:
    name: str  # the ToolCall's
    explanation: str


@dataclass(slots=True)
class _Exchange:
    """A call and its result. A request chained to a stored response has only the result."""

    id: str
    call: Entry | None = None  # the object that holds the name
    asked_in: Entry | None = None
    result: Entry | None = None

    @property
    def name(self) -> str:
        return string_at(self.call, "name") or ""

    @property
    def was_renamed(self) -> bool:
        return self.name.startswith(DENIED_PREFIX)


def answered_ids(dialect: Dialect, document: Any) -> list[str]:
    """The ids of the calls that a request reports on."""
    exchanges = _exchanges(dialect, _history(dialect, document))
    return list(dict.fromkeys(each.id for each in exchanges if each.result or each.was_renamed))


def amend(dialect: Dialect, document: Any, denials: Mapping[str, Denial]) -> Any | None:
    """A changed copy of `document`, or None when there is nothing to change."""
    original = _history(dialect, document)
    if not denials or not original:
        return None
    history = json.loads(json.dumps(original))
    exchanges = [each for each in _exchanges(dialect, history) if each.id in denials]
    uses = Counter(each.id for each in exchanges)
    offered = offered_names(document)
    additions: dict[int, list[Entry]] = defaultdict(list)  # by the identity of the entry that they follow
    for exchange in exchanges:
        denial = denials[exchange.id]
        if not _was_denied(exchange, denial, id_is_shared=uses[exchange.id] > 1):
            continue
        if dialect is Dialect.RESPONSES:
            additions[id(exchange.result)] += _amend_items(exchange, denial, offered)
        else:
            additions[id(exchange.asked_in)] += _amend_messages(exchange, denial, dialect)
    history = [each for entry in history for each in (entry, *additions.get(id(entry), ()))]
    if dialect is Dialect.AGUI:
        history = _without_gaps(history, denials)
    return None if history == original else {**document, _history_key(dialect): history}


def _without_gaps(history: list[Any], denials: Mapping[str, Denial]) -> list[Any]:
    """MAF 1.12 puts an empty message after the result that we added, and its host drops what follows that."""

    def is_gap(before: Any, entry: Any, after: Any) -> bool:
        return (
            string_at(before, "toolCallId") in denials
            and string_at(after, "role") == "tool"
            and isinstance(entry, dict)
            and {**entry, "id": ""} == {"id": "", "role": "assistant", "content": ""}
        )

    around = zip([None, *history], history, [*history[1:], None], strict=False)
    return [entry for before, entry, after in around if not is_gap(before, entry, after)]


def _was_denied(exchange: _Exchange, denial: Denial, *, id_is_shared: bool) -> bool:
    """Models reuse ids, and the true result of an allowed call must never be replaced."""
    if exchange.was_renamed:
        return _original(exchange.name) == _original(denial.name)
    if exchange.result is None or exchange.name not in ("", denial.name):
        return False
    if not id_is_shared and not exchange.id.startswith(legacy_id("")):
        return True
    said = json.dumps(exchange.result.get("content", exchange.result.get("output")))
    return DENIED_PREFIX in said or said.startswith('"Error: Function failed')


def _amend_messages(exchange: _Exchange, denial: Denial, dialect: Dialect) -> list[Entry]:
    if exchange.call is not None:
        exchange.call["name"] = denial.name
    if exchange.result is not None:
        exchange.result["content"] = denial.explanation
        if "name" in exchange.result:
            exchange.result["name"] = denial.name
    elif dialect is Dialect.AGUI:  # its clients answer only the calls that they know
        message = {"id": f"msg_{secrets.token_hex(12)}", "role": "tool", "toolCallId": exchange.id}
        return [{**message, "content": denial.explanation}]
    return []


def _amend_items(exchange: _Exchange, denial: Denial, offered: frozenset[str]) -> list[Entry]:
    kind = _built_in_kind(exchange.id, denial, offered)
    if exchange.call is not None and exchange.was_renamed:
        if kind and (original := _original_item(exchange.call, kind)):
            _become(exchange.call, original)
        else:
            exchange.call["name"], kind = denial.name, None
    elif exchange.call is not None and exchange.call.get("type") in items.NAMED:
        kind = None
    if exchange.result is None:
        return []
    if kind is None:
        exchange.result["output"] = denial.explanation
        if "name" in exchange.result:
            exchange.result["name"] = denial.name
        return []
    if exchange.result["type"] != f"{items.FUNCTION}_output":  # the other guard has been here
        return []
    result, *notes = results_for(kind, exchange.id, denial.explanation)
    _become(exchange.result, result)
    return notes


def _built_in_kind(call_id: str, denial: Denial, offered: frozenset[str]) -> str | None:
    if call_id.startswith(f"{items.APPROVAL}:"):
        return items.APPROVAL
    return denial.name if denial.name.endswith("_call") and denial.name not in offered else None


def _original_item(stand_in: Entry, kind: str) -> Entry | None:
    try:
        item = json.loads(string_at(stand_in, "arguments") or "")
    except (ValueError, RecursionError):
        return None
    return item if string_at(item, "type") == kind else None


def _become(entry: Entry, other: Entry) -> None:
    entry.clear()
    entry.update(other)


def _original(name: str) -> str:
    while name.startswith(DENIED_PREFIX):
        name = name.removeprefix(DENIED_PREFIX)
    return name


def _history_key(dialect: Dialect) -> str:
    return "input" if dialect is Dialect.RESPONSES else "messages"


def _history(dialect: Dialect, document: Any) -> list[Any]:
    history = document.get(_history_key(dialect)) if isinstance(document, dict) else None
    return history if isinstance(history, list) else []


def _exchanges(dialect: Dialect, history: list[Any]) -> list[_Exchange]:
    """Each result is paired with the oldest unanswered call of its id."""
    read = _item_halves if dialect is Dialect.RESPONSES else _message_halves
    exchanges = []
    waiting: dict[str, deque[_Exchange]] = defaultdict(deque)
    for half in (half for entry in objects(history) for half in read(entry)):
        if half.result is not None and waiting[half.id]:
            waiting[half.id].popleft().result = half.result
            continue
        exchanges.append(half)
        if half.result is None:
            waiting[half.id].append(half)
    return exchanges


def _message_halves(message: Entry) -> Iterator[_Exchange]:
    for entry in objects(message.get("tool_calls") or message.get("toolCalls")):
        payload = entry.get("function") or entry.get("custom")
        if (call_id := string_at(entry, "id")) and isinstance(payload, dict):
            yield _Exchange(call_id, payload, message)
    if name := string_at(message, LEGACY, "name"):
        yield _Exchange(legacy_id(_original(name)), message[LEGACY], message)
    if message.get("role") == "function" and (name := string_at(message, "name")):
        yield _Exchange(legacy_id(_original(name)), result=message)
    elif call_id := string_at(message, "tool_call_id") or string_at(message, "toolCallId"):
        yield _Exchange(call_id, result=message)


def _item_halves(item: Entry) -> Iterator[_Exchange]:
    kind, call_id = string_at(item, "type") or "", string_at(item, "call_id")
    if call_id and kind.endswith("_output"):
        yield _Exchange(call_id, result=item)
    elif call_id:
        yield _Exchange(call_id, item, item)
