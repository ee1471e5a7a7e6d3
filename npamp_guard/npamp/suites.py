"""What is negotiated: the generation by ALPN, the rest in the two hello frames."""

from enum import IntEnum

from cryptography.hazmat.primitives.ciphers.aead import AESGCM, ChaCha20Poly1305
from msgspec import Struct

X25519_MLKEM768 = 0x11EC
ED25519 = 0x0807


class Generation(Struct, frozen=True):
    number: int
    strict: bool  # draft-02's state machine, in which a frame that it does not list is fatal

    @property
    def alpn(self) -> str:
        return f"n-pamp/{self.number}"


DRAFT_02 = Generation(3, strict=True)
DRAFT_01 = Generation(2, strict=False)
GENERATIONS = (DRAFT_02, DRAFT_01)  # newest first


class Profile(IntEnum):
    STANDARD = 1
    HIGH = 2
    SOVEREIGN = 3


class Aead(Struct, frozen=True):
    code: int
    name: str
    cipher: type[AESGCM] | type[ChaCha20Poly1305]


AES_256_GCM = Aead(1, "AES-256-GCM", AESGCM)
# Never offered. It is accepted because draft-01 lets a Standard peer have this one alone.
CHACHA20_POLY1305 = Aead(2, "ChaCha20-Poly1305", ChaCha20Poly1305)
AEADS = (AES_256_GCM, CHACHA20_POLY1305)  # by preference


def describe(aead: Aead) -> str:
    return f"Standard: X25519MLKEM768, Ed25519, {aead.name}"
