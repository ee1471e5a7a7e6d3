"""Transport errors: failures below the foreign protocol (NPAMP-BRIDGE §6).

The text gives codes and no layout. This is upstream's: a code octet, a length octet and UTF-8 text, under
content_type 2.
"""

from enum import IntEnum
from typing import NamedTuple

from npamp_guard.npamp.bridge.envelope import MAX_FIELD, ContentType, Frame, FrameType


class Code(IntEnum):
    ENVELOPE_MALFORMED = 1
    PROTOCOL_UNSUPPORTED = 2
    METHOD_UNSUPPORTED = 3
    NOT_DELIVERED = 4
    SAFETY_POLICY = 5
    NOT_RESUMABLE = 6  # NPAMP-CC-STREAM §6.4

    def __str__(self) -> str:
        return self.name.title().replace("_", "")


class TransportError(NamedTuple):
    code: Code
    text: str


def frame(protocol: int, correlation: bytes, code: Code, text: str) -> Frame:
    fitted = text.encode(errors="replace")[:MAX_FIELD].decode(errors="ignore").encode()
    message = bytes((code, len(fitted))) + fitted
    return Frame(FrameType.ERROR, protocol, correlation, message, ContentType.CBOR)


def read(error: Frame) -> TransportError | None:
    """None for a foreign error. No JSON text starts with one of these codes, so content_type 1 is let by."""
    message = error.message
    if (
        error.content_type not in (ContentType.CBOR, ContentType.JSON)
        or not message
        or message[0] not in Code
    ):
        return None
    if len(message) > 1 and len(message) != 2 + message[1]:
        return None
    return TransportError(Code(message[0]), message[2:].decode(errors="replace"))
