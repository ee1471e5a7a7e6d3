"""The text of a chat completion, gathered as it streams by."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from npamp_guard.core.prompt import Message, Role
from npamp_guard.protocols.models.requests import objects

TEXT_KEYS = ("content", "refusal", "reasoning", "reasoning_content")

_UNREAD_EVENTS = 256


class ChatText:
    """Keeps the first `limit` characters. Events are read in batches, so that no token waits for that."""

    def __init__(self, limit: int) -> None:
        self._room = limit
        self._unread: list[bytes] = []
        self._pieces: dict[tuple[str, str], list[str]] = defaultdict(list)

    def add_event(self, raw: bytes) -> None:
        self._unread.append(raw)
        if len(self._unread) >= _UNREAD_EVENTS or len(raw) > 4096:
            self._read_events()

    def add_chunk(self, chunk: dict[str, Any]) -> None:
        self._read_events()
        self._read(chunk)

    def take(self) -> list[Message]:
        self._read_events()
        pieces, self._pieces = self._pieces, defaultdict(list)
        return [Message(Role.MODEL, "".join(text)) for text in pieces.values()]

    def _read_events(self) -> None:
        events, self._unread = self._unread, []
        for raw in events:
            try:
                self._read(msgspec.json.decode(raw.partition(b"data:")[2]))
            except (ValueError, RecursionError, msgspec.DecodeError):
                continue  # text that the guard did not see is only trusted less

    def _read(self, chunk: Any) -> None:
        for choice in objects(chunk.get("choices")) if isinstance(chunk, dict) else ():
            said = choice.get("delta") or choice.get("message")
            if not isinstance(said, dict):
                continue
            for key in TEXT_KEYS:
                if said.get(key) and self._room > 0:
                    text = "".join(_texts(said[key]))
                    self._room -= len(text)
                    self._pieces[str(choice.get("index")), key].append(text)


def _texts(content: Any) -> Iterator[str]:
    """Mistral's content is a list of parts, some with parts of their own."""
    if isinstance(content, str):
        yield content
    for part in objects(content):
        yield from _texts(part.get("text") or part.get("thinking"))
