"""The buffer between a callback that receives a body and a task that reads it."""

import asyncio
from collections.abc import Callable

from npamp_guard.errors import CutShort
from npamp_guard.messages import Stream


class Pipe:
    """A `Stream` that is fed from outside. The feeder bounds it, by `buffered` and `on_read`."""

    def __init__(self, on_read: Callable[[int], None], on_abandon: Callable[[], None]) -> None:
        self._on_read = on_read
        self._on_abandon = on_abandon
        self._chunks: list[bytes] = []
        self._failure: Exception | None = None
        self._changed = asyncio.Event()
        self.buffered = 0
        self.ended = False

    def feed(self, data: bytes) -> None:
        if data and not self.ended:
            self._chunks.append(data)
            self.buffered += len(data)
            self._changed.set()

    def end(self, failure: Exception | None = None) -> None:
        """What was fed is still read first. Only the first ending counts."""
        if not self.ended:
            self.ended = True
            self._failure = failure
            self._changed.set()

    def whole(self) -> bytes | None:
        """The rest of the body, if all of it is here already."""
        return self._take() if self.ended and self._failure is None else None

    async def read(self) -> bytes:
        while not self._chunks and not self.ended:
            self._changed.clear()
            await self._changed.wait()
        if not self._chunks and self._failure is not None:
            raise self._failure
        return self._take()

    def close(self) -> None:
        if not self.ended:
            self.end(CutShort("the reader left"))
            self._on_abandon()

    def _take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        self.buffered = 0
        if data:
            self._on_read(len(data))
        return data


async def read_up_to(body: bytes | Stream, limit: int) -> bytes | None:
    """The whole body, or None if it is longer than `limit`. Closes it either way."""
    if isinstance(body, bytes):
        return body if len(body) <= limit else None
    whole = bytearray()
    try:
        while chunk := await body.read():
            whole += chunk
            if len(whole) > limit:
                return None
    finally:
        body.close()
    return bytes(whole)
