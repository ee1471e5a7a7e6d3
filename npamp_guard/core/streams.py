"""Bodies in flight: the buffer between a callback and a reader, and the tasks that move them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from npamp_guard.core.errors import CutShort
from npamp_guard.core.messages import Stream

HIGH_WATER_BYTES = 256 << 10  # that a pipe holds before its feeder waits
PIECE_BYTES = 256 << 10  # of a large body, that are written in one turn of the loop

_running: set[asyncio.Task[Any]] = set()  # the loop itself holds tasks only weakly


def start_now[T](work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that has already begun, so its `finally` blocks run however early it is cancelled."""
    task = asyncio.Task(work, loop=asyncio.get_running_loop(), eager_start=True)
    if not task.done():
        _running.add(task)
        task.add_done_callback(_running.discard)
    return task


async def pieces(data: bytes) -> AsyncIterator[bytes]:
    """`data` in pieces, with a turn of the loop between them."""
    for start in range(0, len(data), PIECE_BYTES):
        if start:
            await asyncio.sleep(0)
        yield data[start : start + PIECE_BYTES]


class Pipe:
    """A `Stream` that is fed from outside. The feeder bounds it, by `room` or `on_read`."""

    def __init__(
        self, on_read: Callable[[int], object] | None = None, on_abandon: Callable[[], object] | None = None
    ) -> None:
        self._on_read = on_read
        self._on_abandon = on_abandon
        self._chunks: list[bytes] = []
        self._failure: Exception | None = None
        self._changed = asyncio.Event()
        self._room: asyncio.Event | None = None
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

    async def room(self) -> None:
        """Wait while the reader is behind."""
        while self.buffered > HIGH_WATER_BYTES and not self.ended:
            self._room = asyncio.Event()
            await self._room.wait()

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
            self._wake_feeder()
            if self._on_abandon is not None:
                self._on_abandon()

    def _take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        self.buffered = 0
        self._wake_feeder()
        if data and self._on_read is not None:
            self._on_read(len(data))
        return data

    def _wake_feeder(self) -> None:
        if self._room is not None:
            self._room.set()


def as_stream(body: bytes | Stream) -> Stream:
    if not isinstance(body, bytes):
        return body
    pipe = Pipe()
    pipe.feed(body)
    pipe.end()
    return pipe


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
