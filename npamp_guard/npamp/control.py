"""The bodies of the frames that manage an association."""

from npamp_guard.npamp import cbor, tlv
from npamp_guard.npamp.errors import ErrorCode, Malformed, ProtocolError, Violation
from npamp_guard.npamp.tlv import Tag

_CODE, _CONTEXT = 1, 2
_COUNTER_SIZE = 8


def counter(value: int) -> bytes:
    return value.to_bytes(_COUNTER_SIZE)


def read_counter(value: bytes) -> int:
    """An epoch, a ratchet generation or a flow limit."""
    if len(value) != _COUNTER_SIZE:
        raise Malformed(f"a counter of {len(value)} octets, not {_COUNTER_SIZE}")
    return int.from_bytes(value)


def epoch_marker(epoch: int) -> bytes:
    return tlv.encode(Tag.KEY_UPDATE_MARKER, counter(epoch))


def read_epoch_marker(body: bytes) -> int:
    try:
        [value] = tlv.values(body, (Tag.KEY_UPDATE_MARKER,))
        return read_counter(value)
    except Malformed as error:
        raise Violation(ErrorCode.KEY_UPDATE_OUT_OF_ORDER, str(error)) from None


def error_body(error: ProtocolError) -> bytes:
    """The context stays empty: the code is all that a peer may act on."""
    code = error.code if isinstance(error, Violation) else ErrorCode.UNEXPECTED_MESSAGE
    return cbor.encode({_CODE: code, _CONTEXT: b""})


def describe_error(body: bytes) -> str:
    """What a peer's ERROR says. Draft-01 defines no body, so one that cannot be read is no new fault."""
    try:
        fields = cbor.decode(body)
    except Malformed:
        fields = None
    code = fields.get(_CODE) if isinstance(fields, dict) else None
    if type(code) is not int:
        return "the peer reported an error"
    return f"the peer reported {ErrorCode(code).name.lower() if code in ErrorCode else f'error {code}'}"
