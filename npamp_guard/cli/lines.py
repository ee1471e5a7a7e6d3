"""MCP's stdio transport, a message a line, as a `Socket`. On threads: a standard stream may be a file."""

import asyncio
import contextlib
import os
import threading
from concurrent.futures import CancelledError
from typing import IO

from npamp_guard.core.errors import SocketClosed
from npamp_guard.core.messages import SocketMessage
from npamp_guard.protocols.mcp.oversize import SAMPLE_BYTES

_NORMAL, _BROKEN = 1000, 1006


class LineSocket:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], limit: int) -> None:
        self._outgoing = outgoing
        self._limit = limit
        self._lines: asyncio.Queue[SocketMessage | None] = asyncio.Queue(1)
        self._writing = asyncio.Lock()
        # A reader of its own: the interpreter cannot exit while a thread holds the lock of sys.stdin.
        reader = os.fdopen(os.dup(incoming.fileno()), "rb")
        threading.Thread(target=self._read, args=(reader, asyncio.get_running_loop()), daemon=True).start()

    async def receive(self) -> SocketMessage:
        message = await self._lines.get()
        if message is None:
            raise SocketClosed(_NORMAL)
        return message

    async def send(self, message: SocketMessage) -> None:
        data = message.data.encode() if isinstance(message.data, str) else message.data
        # Within JSON a carriage return is white space, but Python's readers end a line there.
        line = data.replace(b"\r", b" ") + b"\n"
        try:
            async with self._writing:
                await asyncio.to_thread(self._write, line)
        except (OSError, ValueError):
            raise SocketClosed(_BROKEN) from None

    def close(self, code: int = _NORMAL, reason: str = "") -> None:
        threading.Thread(target=self._close, daemon=True).start()  # it waits for a write that is under way

    def _close(self) -> None:
        with contextlib.suppress(OSError):
            self._outgoing.close()

    def _write(self, line: bytes) -> None:
        self._outgoing.write(line)
        self._outgoing.flush()

    def _read(self, reader: IO[bytes], loop: asyncio.AbstractEventLoop) -> None:
        def deliver(message: SocketMessage | None) -> None:
            asyncio.run_coroutine_threadsafe(self._lines.put(message), loop).result()

        with contextlib.suppress(RuntimeError, CancelledError):  # the loop has ended
            with contextlib.suppress(OSError):
                while line := reader.readline(self._limit + 2):
                    if len(message := line.rstrip(b"\r\n")) > self._limit:
                        deliver(SocketMessage(_two_ends(line, reader), oversize=True))
                    elif message.strip():
                        deliver(SocketMessage(message))
            deliver(None)


def _two_ends(start: bytes, reader: IO[bytes]) -> bytes:
    tail = start[-SAMPLE_BYTES:]
    while not tail.endswith(b"\n") and (more := reader.readline(1 << 20)):
        tail = (tail + more)[-SAMPLE_BYTES:]
    return start[:SAMPLE_BYTES] + tail
