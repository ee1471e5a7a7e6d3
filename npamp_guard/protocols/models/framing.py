"""The ways in which model APIs wrap the JSON events of a stream."""

import base64
import binascii
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from npamp_guard.core.adapter import Frame, Splitter
from npamp_guard.formats import aws_events, json_edit, json_streams, sse, strict_json
from npamp_guard.protocols.models.gate import framing_problem
from npamp_guard.protocols.models.shapes import UnreadableReply, members, parse, string

AWS_ERROR = "modelStreamErrorException"


class Framing(ABC):
    keep_alive: ClassVar[bytes]  # what clients skip between two frames
    is_text: ClassVar[bool] = True  # so that a frame which cannot be unwrapped can still be searched

    @abstractmethod
    def splitter(self, limit: int) -> Splitter[Frame]: ...

    @abstractmethod
    def unwrap(self, raw: bytes) -> tuple[str, bytes]:
        """The event's name and its JSON text, each empty if it has none. Raises `UnreadableReply`."""

    @abstractmethod
    def rewrap(self, raw: bytes, data: bytes) -> bytes:
        """The same frame around other JSON text."""

    @abstractmethod
    def wrap(self, name: str, data: bytes) -> bytes | None:
        """A new frame, if one can be put between any two others."""

    def edited(self, raw: bytes, body: Any) -> bytes:
        return self.rewrap(raw, json_edit.spliced(self.unwrap(raw)[1], body))


class ServerSentEvents(Framing):
    keep_alive = sse.KEEP_ALIVE

    def splitter(self, limit: int) -> Splitter[Frame]:
        return sse.Splitter(limit)

    def unwrap(self, raw: bytes) -> tuple[str, bytes]:
        if problem := framing_problem(raw):
            raise UnreadableReply(problem)
        event = sse.Event(raw)
        data, name = event.data or b"", event.name.decode(errors="replace")
        if b"\n" in data:
            _require_one_reading(raw, data)
        return "" if name == "message" else name, data

    def rewrap(self, raw: bytes, data: bytes) -> bytes:
        return sse.Event(raw).with_data(data).raw

    def wrap(self, name: str, data: bytes) -> bytes:
        return sse.encode(data, name.encode())


def _require_one_reading(raw: bytes, data: bytes) -> None:
    """Some clients take each `data` line for an event, and some skip one that has no space after `data:`."""
    spacings = {line.startswith(b"data: ") for line in raw.splitlines() if line.startswith(b"data:")}
    lines = [line for line in map(bytes.strip, data.splitlines()) if line]
    if len(lines) > 1 and (len(spacings) > 1 or any(map(_is_whole_object, lines))):
        raise UnreadableReply("the reply has an event whose lines clients would join in different ways")


def _is_whole_object(line: bytes) -> bool:
    try:
        return line.startswith(b"{") and bool(strict_json.loads(line, constants=True))
    except strict_json.NotJson:
        return False
    except strict_json.Ambiguous:
        return True


class JsonLines(Framing):
    keep_alive = b" "  # an empty line would be an error

    def splitter(self, limit: int) -> Splitter[Frame]:
        return json_streams.LineSplitter(limit)

    def unwrap(self, raw: bytes) -> tuple[str, bytes]:
        return "", raw if raw.strip() else b""

    def rewrap(self, raw: bytes, data: bytes) -> bytes:
        return data

    def wrap(self, name: str, data: bytes) -> bytes:
        return data + b"\n"


class JsonArray(Framing):
    keep_alive = b" "

    def splitter(self, limit: int) -> Splitter[Frame]:
        return json_streams.ItemSplitter(limit)

    def unwrap(self, raw: bytes) -> tuple[str, bytes]:
        return "", raw.lstrip(b"[,] \t\r\n")

    def rewrap(self, raw: bytes, data: bytes) -> bytes:
        return raw.removesuffix(self.unwrap(raw)[1]) + data

    def wrap(self, name: str, data: bytes) -> None:
        return None


class AwsEvents(Framing):
    keep_alive = aws_events.encode({b":message-type": b"event", b":event-type": b"keepAlive"}, b"{}")
    is_text = False

    def splitter(self, limit: int) -> Splitter[Frame]:
        return aws_events.Splitter(limit)

    def unwrap(self, raw: bytes) -> tuple[str, bytes]:
        """Every exception has the name `AWS_ERROR`."""
        try:
            headers, payload = aws_events.Message(raw).decode()
        except aws_events.Damaged as problem:
            raise UnreadableReply(f"in the reply, {problem}") from None
        kind = headers.get(b":message-type")
        if kind in (b"exception", b"error"):
            return AWS_ERROR, b"{}"
        if kind != b"event":
            raise UnreadableReply("the reply has a message that is neither an event nor an error")
        return headers.get(b":event-type", b"").decode(errors="replace"), payload

    def rewrap(self, raw: bytes, data: bytes) -> bytes:
        return aws_events.Message(raw).with_payload(data).raw

    def wrap(self, name: str, data: bytes) -> bytes:
        kind = b"exception" if name == AWS_ERROR else b"event"
        headers = {b":%s-type" % kind: name.encode(), b":content-type": b"application/json"}
        return aws_events.encode({**headers, b":message-type": kind}, data)


class AwsChunks(AwsEvents):
    """Bedrock's InvokeModel, which carries the model's own events in base64."""

    def unwrap(self, raw: bytes) -> tuple[str, bytes]:
        name, payload = super().unwrap(raw)
        if name != "chunk":
            return name, payload if name == AWS_ERROR else b""
        text = string(members(parse(payload), "bytes").get("bytes"))
        try:
            return "", base64.b64decode(text, validate=True)
        except (binascii.Error, ValueError):
            raise UnreadableReply("the reply has a chunk that is not clean base64") from None

    def rewrap(self, raw: bytes, data: bytes) -> bytes:
        return super().rewrap(raw, _chunk(data))

    def wrap(self, name: str, data: bytes) -> bytes:
        return super().wrap(name, data) if name == AWS_ERROR else super().wrap("chunk", _chunk(data))


def _chunk(data: bytes) -> bytes:
    return strict_json.dumps({"bytes": base64.b64encode(data).decode()})
