"""MCP's stdio framing: a message on each line."""

from collections.abc import Iterator
from typing import IO, NamedTuple

SAMPLE_BYTES = 4096  # of each end of a message that is too large: enough to find its id


class Line(NamedTuple):
    data: bytes
    oversize: bool = False  # if so, `data` is only its two ends


def read_lines(reader: IO[bytes], limit: int) -> Iterator[Line]:
    while line := reader.readline(limit + 2):
        if len(message := line.rstrip(b"\r\n")) > limit:
            yield Line(_two_ends(line, reader), oversize=True)
        elif message.strip():
            yield Line(message)


def write_line(writer: IO[bytes], message: bytes) -> None:
    # Within JSON a carriage return is white space, but Python's readers end a line there.
    writer.write(message.replace(b"\r", b" ").replace(b"\n", b" ") + b"\n")
    writer.flush()


def _two_ends(start: bytes, reader: IO[bytes]) -> bytes:
    tail = start[-SAMPLE_BYTES:]
    while not tail.endswith(b"\n") and (more := reader.readline(1 << 20)):
        tail = (tail + more)[-SAMPLE_BYTES:]
    return start[:SAMPLE_BYTES] + tail
