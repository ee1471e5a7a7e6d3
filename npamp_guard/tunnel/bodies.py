"""Reading a server's response on the egress: whole, in chunks, or in events."""

from collections import deque

from npamp_guard.core.errors import CutShort, TooLarge
from npamp_guard.core.messages import Response, header, media_type
from npamp_guard.formats import sse
from npamp_guard.tunnel.limits import CHUNK_BYTES, WHOLE_BYTES


def is_event_stream(response: Response) -> bool:
    return media_type(response.headers) == sse.MEDIA_TYPE


def is_small(response: Response) -> bool:
    """Worth waiting for, so that it crosses in one frame."""
    if isinstance(response.body, bytes):
        return len(response.body) <= WHOLE_BYTES
    length = header(response.headers, b"content-length")
    is_number = length.isascii() and length.isdigit() and len(length) < 10
    return is_number and int(length) <= WHOLE_BYTES and not is_event_stream(response)


class BodyReader:
    """One interface over a body that came whole and one that is still arriving."""

    def __init__(self, response: Response) -> None:
        body = response.body
        self._stream = None if isinstance(body, bytes) else body
        self._held = deque([body] if isinstance(body, bytes) and body else [])
        self._offset = 0  # into the first of those held

    async def whole(self, limit: int) -> bytes | None:
        """All of it, or None if it is longer than `limit`. `chunk` can still read it from the start."""
        size = sum(map(len, self._held))
        while size <= limit and await self._fill():
            size += len(self._held[-1])
        return b"".join(self._held) if size <= limit else None

    async def chunk(self) -> bytes:
        """Up to `CHUNK_BYTES`; empty at the end."""
        if not self._held and not await self._fill():
            return b""
        first, start = self._held[0], self._offset
        self._offset += CHUNK_BYTES
        if self._offset >= len(first):
            self._held.popleft()
            self._offset = 0
        return first[start : start + CHUNK_BYTES]

    async def _fill(self) -> bool:
        if self._stream is not None and (data := await self._stream.read()):
            self._held.append(data)
            return True
        self._stream = None
        return False


class EventReader:
    def __init__(self, body: BodyReader, limit: int, first_chunk: bytes = b"") -> None:
        self._body = body
        self._limit = limit
        self._splitter = sse.Splitter(limit)
        self._first_chunk = first_chunk

    async def events(self) -> list[sse.Event]:
        """Those that are whole by now, and at least one; none at the end."""
        try:
            while chunk := self._first_chunk or await self._body.chunk():
                self._first_chunk = b""
                if events := self._splitter.feed(chunk):
                    return events
        except TooLarge:
            raise CutShort(f"an event is larger than {self._limit} bytes (limits.body_bytes)") from None
        return self._splitter.finish()
