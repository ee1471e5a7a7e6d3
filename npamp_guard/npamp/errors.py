"""What is raised for bytes that break the protocol."""

from enum import IntEnum


class ErrorCode(IntEnum):
    """Core, "Error/Alert Code Registry"."""

    UNEXPECTED_MESSAGE = 1
    DECRYPT_FAILED = 2
    REPLAY_DETECTED = 3
    UNKNOWN_CHANNEL = 4
    UNKNOWN_CRITICAL_TLV = 5
    HANDSHAKE_TIMEOUT = 6
    DOWNGRADE_DETECTED = 7
    CLOSE_INCOMPLETE = 8
    KEY_UPDATE_OUT_OF_ORDER = 9
    FLOW_CONTROL_ERROR = 10


class ProtocolError(Exception):
    """The base of every error that input can cause. Messages never quote the input's text."""


class Malformed(ProtocolError):
    """A TLV, a CBOR body or a key that cannot be read."""


class BrokenFraming(ProtocolError):
    """A frame header that cannot be trusted, and so neither can the bytes after it."""


class Violation(ProtocolError):
    """A fatal condition that has a code in the registry."""

    def __init__(self, code: ErrorCode, detail: str) -> None:
        super().__init__(f"{code.name.lower()}: {detail}")
        self.code = code


class Incompatible(ProtocolError):
    """The peer offers no profile or algorithm that is implemented here."""


class UnknownKey(ProtocolError):
    """The peer proved that it holds a key, and that key is not one that we trust."""

    def __init__(self, key: bytes) -> None:
        super().__init__(f"the peer's key ed25519:{key.hex()} is not pinned")
        self.key = key
