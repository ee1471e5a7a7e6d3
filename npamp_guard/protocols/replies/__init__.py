"""Judge the tool calls in a model's or an AG-UI host's reply before the app sees any part of them.

A denied call is renamed, so that the app finds no such tool, runs the others and goes on. In the app's next
request, `amend` restores the name and gives the model the reason as the call's result.
"""

from typing import Any

from npamp_guard.protocols.reading import Dialect
from npamp_guard.protocols.replies.agui import AguiGate
from npamp_guard.protocols.replies.chat import ChatGate
from npamp_guard.protocols.replies.gate import Gate
from npamp_guard.protocols.replies.history import Denial, amend, answered_ids
from npamp_guard.protocols.replies.judging import Judge, ToolCall
from npamp_guard.protocols.replies.responses import ResponsesGate
from npamp_guard.protocols.replies.shapes import UnreadableReply

__all__ = ["Denial", "Gate", "Judge", "ToolCall", "UnreadableReply", "amend", "answered_ids", "gate_for"]

_GATES: dict[Dialect, type[Gate]] = {
    Dialect.CHAT: ChatGate,
    Dialect.RESPONSES: ResponsesGate,
    Dialect.AGUI: AguiGate,
}


def gate_for(dialect: Dialect, judge: Judge, limit: int, document: Any = None) -> Gate:
    """A gate for one reply. It holds at most `limit` bytes; `document` is the request that was answered."""
    return _GATES[dialect](judge, limit, document)
