"""The HTTP class: requests, responses and their chunks as HTTP-Carriage Objects (NPAMP-CC-HTTP §4)."""

from enum import IntEnum
from typing import Any, NamedTuple

from msgspec import Struct

from npamp_guard.npamp import cbor
from npamp_guard.npamp.bridge.envelope import FINAL, MAX_FIELD, ContentType, Frame, FrameType, SafetyLabel
from npamp_guard.npamp.bridge.registry import ProtocolId
from npamp_guard.npamp.errors import Malformed

type Fields = tuple[tuple[bytes, bytes], ...]

KIND, METHOD, TARGET, AUTHORITY, SCHEME, STATUS, REASON, HEADERS, BODY, TRAILERS, PASSTHROUGH = range(1, 12)
_TYPES = dict(enumerate((int, str, str, str, str, int, str, list, bytes, list, dict), start=KIND))
_FIRST_EXTENSION = 64  # §4.6
_SELECTED_HEADERS, _SELECTED_TRAILERS, _REDIRECT = 1, 2, 3  # §5.2
_LOCATION = 1  # §5.3


class Kind(IntEnum):
    REQUEST = 1
    RESPONSE = 2
    STREAM_DATA = 3
    STREAM_END = 4


class _Shape(NamedTuple):
    kind: Kind
    required: set[int]
    optional: set[int]


_REQUEST = _Shape(Kind.REQUEST, {KIND, METHOD, TARGET}, {AUTHORITY, SCHEME, HEADERS, BODY, PASSTHROUGH})
_SHAPES = {  # §4.2. §5.2 lets a whole response have trailers.
    FrameType.REQUEST: _REQUEST,
    FrameType.NOTIFY: _REQUEST,
    FrameType.RESPONSE: _Shape(Kind.RESPONSE, {KIND, STATUS}, {REASON, HEADERS, BODY, TRAILERS, PASSTHROUGH}),
    FrameType.STREAM_DATA: _Shape(Kind.STREAM_DATA, {KIND}, {BODY}),
    FrameType.STREAM_END: _Shape(Kind.STREAM_END, {KIND}, {HEADERS, TRAILERS, PASSTHROUGH}),
}


class Request(Struct, frozen=True):
    method: str
    target: str
    headers: Fields = ()
    body: bytes = b""
    authority: str | None = None
    scheme: str | None = None


class Response(Struct, frozen=True):
    status: int
    headers: Fields = ()
    body: bytes | None = None  # None in the head of a stream (§7)


def routing_key(method: str, target: str) -> bytes:
    """§2.4. Empty when it does not fit, since §4.7 checks only a field that is not."""
    key = f"{method} {target}".encode()
    return key if len(key) <= MAX_FIELD else b""


def request_frame(correlation: bytes, request: Request, label: SafetyLabel | None) -> Frame:
    members = {
        KIND: Kind.REQUEST.value,
        METHOD: request.method,
        TARGET: request.target,
        AUTHORITY: request.authority,
        SCHEME: request.scheme,
        HEADERS: _entries(request.headers),
        BODY: request.body or None,
    }
    frame = _frame(FrameType.REQUEST, correlation, members)
    frame.method, frame.label = routing_key(request.method, request.target), label
    return frame


def response_frame(correlation: bytes, response: Response) -> Frame:
    """A whole response has the body key even when that is empty, which tells it from a head."""
    members = {
        KIND: Kind.RESPONSE.value,
        STATUS: response.status,
        HEADERS: _entries(response.headers),
        BODY: response.body,
    }
    return _frame(FrameType.RESPONSE, correlation, members)


def chunk_frame(correlation: bytes, chunk: bytes) -> Frame:
    return _frame(FrameType.STREAM_DATA, correlation, {KIND: Kind.STREAM_DATA.value, BODY: chunk})


def end_frame(correlation: bytes) -> Frame:
    frame = _frame(FrameType.STREAM_END, correlation, {KIND: Kind.STREAM_END.value})
    frame.flags = FINAL
    return frame


def read_request(frame: Frame) -> Request:
    members = _members(frame)
    method, target = members[METHOD], members[TARGET]
    if frame.method and frame.method != f"{method} {target}".encode():
        raise Malformed("the envelope's method differs from the object's method and target")
    headers = _fields(members.get(HEADERS, []))
    return Request(
        method, target, headers, members.get(BODY, b""), members.get(AUTHORITY), members.get(SCHEME)
    )


def read_response(frame: Frame) -> Response:
    members = _members(frame)
    if not 100 <= members[STATUS] <= 599:
        raise Malformed("the status is outside 100 to 599")
    return Response(members[STATUS], _fields(members.get(HEADERS, [])), members.get(BODY))


def read_chunk(frame: Frame) -> bytes:
    """A STREAM_DATA frame's octets; none for a STREAM_END, whose trailers are checked and dropped."""
    chunk: bytes = _members(frame).get(BODY, b"")
    return chunk


def _frame(frame_type: FrameType, correlation: bytes, members: dict[int, Any]) -> Frame:
    present = {key: value for key, value in members.items() if value is not None}
    return Frame(frame_type, ProtocolId.HTTP, correlation, cbor.encode(present), ContentType.CBOR)


def _entries(fields: Fields) -> list[tuple[str, bytes]] | None:
    return [(name.lower().decode("latin-1"), value) for name, value in fields] or None


def _members(frame: Frame) -> dict[int, Any]:
    shape = _SHAPES.get(frame.type)
    if shape is None or frame.content_type is not ContentType.CBOR:
        raise Malformed("an HTTP-Carriage Object is carried with content_type 2, and never in an error")
    found = cbor.decode(frame.message)
    if not isinstance(found, dict) or not all(type(key) is int for key in found):
        raise Malformed("an HTTP-Carriage Object is a map with integer keys")
    members = {key: value for key, value in found.items() if key < _FIRST_EXTENSION}
    if members.get(KIND) != shape.kind:
        raise Malformed("the object's kind contradicts the frame type")
    if members.keys() - shape.optional != shape.required:
        raise Malformed("the object lacks a key that its kind requires, or has one that it forbids")
    if any(type(value) is not _TYPES[key] for key, value in members.items()):
        raise Malformed("a value in the object has the wrong type")
    if PASSTHROUGH in members or TRAILERS in members:
        _check_passthrough(members)
    return members


def _fields(entries: object) -> Fields:
    if not isinstance(entries, list):
        raise Malformed("fields are an array")
    fields = []
    for entry in entries:
        if type(entry) is not list or [type(part) for part in entry] != [str, bytes]:
            raise Malformed("a field is a text name and a byte-string value")
        if entry[0].startswith(":"):
            raise Malformed("a pseudo-header is among the fields")
        fields.append((entry[0].encode(), entry[1]))
    return tuple(fields)


def _check_passthrough(members: dict[int, Any]) -> None:
    """§5: the passthrough block is only a view of the message, and may not contradict it."""
    passthrough = members.get(PASSTHROUGH, {})
    headers, trailers = set(_fields(members.get(HEADERS, []))), set(_fields(members.get(TRAILERS, [])))
    selected = set(_fields(passthrough.get(_SELECTED_HEADERS, [])))
    redirect = passthrough.get(_REDIRECT)
    if STATUS in members and isinstance(redirect, dict) and isinstance(redirect.get(_LOCATION), str):
        selected.add((b"location", redirect[_LOCATION].encode()))
    if not selected <= headers or not set(_fields(passthrough.get(_SELECTED_TRAILERS, []))) <= trailers:
        raise Malformed("the passthrough block contradicts the message's fields")
