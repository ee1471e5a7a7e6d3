"""Have one reply's tool calls checked, and remember the verdicts."""

import hashlib
import json
import re
import secrets
from typing import Any

from msgspec import Struct

from npamp_guard.core.context import ModelTurn
from npamp_guard.core.copying import replace
from npamp_guard.core.prompt import DENIED_PREFIX, Message, Role, ToolCall
from npamp_guard.formats import strict_json
from npamp_guard.protocols.models.limits import MAX_CALLS_PER_REPLY, MAX_SIGNED_NAME_CHARS
from npamp_guard.protocols.models.shapes import UnreadableReply, string

NOT_AN_OBJECT = "Its arguments are not one clean JSON object."
TWO_READINGS = "Its parts disagree, so that clients would read it in different ways."


class Refusal(Struct, frozen=True):
    """How a denied call is shown to the app."""

    id: str  # made up, if the model gave none
    name: str  # of no tool that the app has
    explanation: str
    arguments: dict[str, Any] | None = None  # in place of its own, to bring the model the reason


def arguments_text(value: Any) -> str:
    """Arguments are JSON in a string, but some servers send the object itself."""
    return json.dumps(value) if isinstance(value, dict) else string(value)


def function_call(call_id: str, name: str, text: str) -> ToolCall:
    try:
        arguments = strict_json.loads(text) if text.strip() not in ("", "null") else {}
    except ValueError:
        arguments = None
    if isinstance(arguments, dict):
        return ToolCall(call_id, name, arguments)
    # A forgiving client would mend the text, and run what the policy never saw.
    return ToolCall(call_id, name, {"raw": text}, NOT_AN_OBJECT)


def contradicts(text: str, call: ToolCall, *, or_its_start: bool = False) -> bool:
    """Whether a client that assembled `text` would have arguments to run, other than the call's."""
    try:
        rival = json.JSONDecoder().raw_decode(text.lstrip())[0] if or_its_start else json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(rival, dict) and bool(rival) and _digest(rival) != _digest(call.arguments)


def disputed(call: ToolCall) -> ToolCall:
    return replace(call, flaw=call.flaw or TWO_READINGS)


def same_call(one: ToolCall, other: ToolCall) -> bool:
    return _identity(one) == _identity(other)


def _identity(call: ToolCall) -> bytes:
    return _digest([call.id, call.name, call.arguments])


def _digest(value: Any) -> bytes:
    # Not `==`, to which 1 and true are the same.
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


class ToolCallChecker:
    """For one reply. `offered` holds the names of the tools that the app has.

    If the request `is_signed`, the next will be too, and the guard can change nothing in it.
    """

    def __init__(self, turn: ModelTurn, offered: frozenset[str], *, is_signed: bool = False) -> None:
        self._is_signed = is_signed
        self.turn = turn
        self._refusals: dict[bytes, Refusal | None] = {}
        self._checked = 0
        self.offered = offered

    def is_renamed(self, name: str) -> bool:
        """Whether the guard on the other side has denied this call already."""
        return name.startswith(DENIED_PREFIX) and name not in self.offered

    async def check(self, call: ToolCall) -> Refusal | None:
        if self.is_renamed(call.name):
            self.turn.observe(Message(Role.MODEL, call.arguments, call_id=call.id, tool=call.name))
            return None
        self._checked += 1
        require_few(self._checked)
        call_id = call.id or f"call_{secrets.token_hex(12)}"
        asked = replace(call, id=call_id)
        if strict_json.has_constant(call.arguments):
            asked = replace(asked, arguments={"raw": json.dumps(call.arguments)}, flaw=NOT_AN_OBJECT)
        verdict = await self.turn.check(asked)
        refusal = None if verdict is None else self._refusal(asked, verdict.explanation)
        self._refusals[_identity(call)] = refusal
        return refusal

    async def recall(self, call: ToolCall) -> Refusal | None:
        """For a summary that repeats the stream's calls. One that was not in the stream is checked now."""
        identity = _identity(call)
        return self._refusals[identity] if identity in self._refusals else await self.check(call)

    def _refusal(self, call: ToolCall, explanation: str) -> Refusal:
        name, arguments = DENIED_PREFIX + call.name, None
        if self._is_signed:
            name = re.sub(r"[^A-Za-z0-9_-]", "_", name[:MAX_SIGNED_NAME_CHARS])
            arguments = {"policy_denied": explanation, "arguments": call.arguments}
        while name in self.offered:
            name = DENIED_PREFIX + name
        return Refusal(call.id, name, explanation, arguments)


def require_few(calls: int) -> None:
    if calls > MAX_CALLS_PER_REPLY:
        raise UnreadableReply(f"the reply has more than {MAX_CALLS_PER_REPLY} tool calls")
