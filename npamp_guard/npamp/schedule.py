"""The transcript and every derivation (binding §3, §5, §6.2 and §9)."""

import hashlib
import hmac
import struct
from enum import IntEnum

from cryptography.hazmat.primitives.hashes import SHA256, SHA384
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

_HASH_BY_SIZE = {32: SHA256(), 48: SHA384()}  # a secret is as long as its profile's hash
_TRAFFIC_CONTEXT = struct.Struct(">BQHH")


class Role(IntEnum):
    """Who sends. The value is the direction octet of a traffic secret."""

    CLIENT = 0
    SERVER = 1

    @property
    def other(self) -> "Role":
        return Role(1 - self)


class Transcript:
    """A running hash of frame types and encoded TLVs, without the rest of each header."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add_frame(self, frame_type: int, tlvs: bytes) -> bytes:
        return self.add(frame_type.to_bytes(2) + tlvs)

    def add(self, tlvs: bytes) -> bytes:
        """Returns the hash of everything so far."""
        self._hash.update(tlvs)
        return self._hash.digest()


def extract(salt: bytes, material: bytes) -> bytes:
    return HKDF.extract(_HASH_BY_SIZE[len(salt)], salt, material)


def expand(secret: bytes, info: bytes, length: int) -> bytes:
    return HKDFExpand(_HASH_BY_SIZE[len(secret)], length, info).derive(secret)


def expand_label(secret: bytes, label: str, context: bytes = b"", length: int | None = None) -> bytes:
    length = len(secret) if length is None else length
    name = f"n-pamp {label}".encode()
    return expand(
        secret, struct.pack(">HB", length, len(name)) + name + bytes([len(context)]) + context, length
    )


def handshake_secret(shared: bytes) -> bytes:
    return extract(bytes(32), shared)


def sender_secret(handshake: bytes, sender: Role, transcript: bytes) -> bytes:
    return expand_label(handshake, "c hs" if sender is Role.CLIENT else "s hs", transcript)


def master_secret(handshake: bytes, transcript: bytes) -> bytes:
    return expand_label(handshake, "master", transcript)


def finished_key(sender: bytes) -> bytes:
    return expand_label(sender, "finished")


def finished(key: bytes, transcript: bytes) -> bytes:
    return hmac.digest(key, transcript, "sha256")


def traffic_secret(root: bytes, sender: Role, epoch: int, aead: int, channel: int) -> bytes:
    return expand_label(root, "traffic", _TRAFFIC_CONTEXT.pack(sender, epoch, aead, channel))


def key_and_iv(traffic: bytes) -> tuple[bytes, bytes]:
    return expand_label(traffic, "key", length=32), expand_label(traffic, "iv", length=12)


def ratcheted(root: bytes, generation: int) -> bytes:
    return expand_label(root, "master ratchet", generation.to_bytes(8))


def rekeyed(root: bytes, shared: bytes, transcript: bytes) -> bytes:
    return expand_label(extract(root, shared), "master ratchet rekem", transcript)
