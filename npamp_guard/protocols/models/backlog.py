"""The events that wait while a tool call is incomplete.

Everything waits in its order, so that an allowed reply comes out as it went in. Only text may not wait: it
goes ahead of the calls, and takes along the other events that it may depend on, such as its message's start.
"""

from typing import Any

from msgspec import Struct

from npamp_guard.formats import json_edit, sse
from npamp_guard.protocols.models.shapes import UnreadableReply


class Held(Struct):
    raw: bytes  # what the app will get
    body: dict[str, Any]
    pinned: bool  # nothing takes it ahead of the calls

    def rewrite(self) -> None:
        """After `body` was edited."""
        event = sse.Event(self.raw)
        self.raw = event.with_data(json_edit.spliced(event.data or b"{}", self.body)).raw


class Backlog:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._passed = 0  # events before this one are all pinned
        self.events: list[Held] = []

    def pin(self, raw: bytes, body: dict[str, Any]) -> Held:
        return self._add(Held(raw, body, pinned=True))

    def follow(self, raw: bytes) -> bytes:
        """An event that keeps its place: it goes out now only if nothing waits."""
        if not self.events:
            return raw
        self._add(Held(raw, {}, pinned=False))
        return b""

    def overtake(self, raw: bytes) -> bytes:
        recent = self.events[self._passed :]
        self.events[self._passed :] = [held for held in recent if held.pinned]
        self._passed = len(self.events)
        ahead = b"".join(held.raw for held in recent if not held.pinned)
        self._size -= len(ahead)
        return ahead + raw

    def release(self) -> bytes:
        events, self.events = self.events, []
        self._size = self._passed = 0
        return b"".join(held.raw for held in events)

    def abandon(self) -> bytes:
        """The server has failed, so its unfinished calls are dropped."""
        rest = self.overtake(b"")
        self.release()
        return rest

    def _add(self, held: Held) -> Held:
        self._size += len(held.raw)
        if self._size > self._limit:
            raise UnreadableReply(
                f"the reply's tool calls take more than {self._limit} bytes (setting: limits.body_bytes)"
            )
        self.events.append(held)
        return held
