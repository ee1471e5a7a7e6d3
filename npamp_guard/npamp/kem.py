"""X25519MLKEM768. Despite the name, the ML-KEM part comes first everywhere (binding §4)."""

from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey, MLKEM768PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from msgspec import Struct, field

from npamp_guard.npamp.errors import Malformed

SHARE_SIZE = 1216
_CURVE_SIZE = 32


class Encapsulation(NamedTuple):
    ciphertext: bytes
    shared: bytes


class KeyPair(Struct, frozen=True):
    lattice: MLKEM768PrivateKey = field(default_factory=MLKEM768PrivateKey.generate)
    curve: X25519PrivateKey = field(default_factory=X25519PrivateKey.generate)

    def share(self) -> bytes:
        return self.lattice.public_key().public_bytes_raw() + self.curve.public_key().public_bytes_raw()

    def decapsulate(self, ciphertext: bytes) -> bytes:
        try:
            return self.lattice.decapsulate(ciphertext[:-_CURVE_SIZE]) + _agree(self.curve, ciphertext)
        except ValueError:
            raise Malformed("the KEM ciphertext has the wrong size or a low-order point") from None


def encapsulate(share: bytes) -> Encapsulation:
    curve = X25519PrivateKey.generate()
    try:
        shared, ciphertext = MLKEM768PublicKey.from_public_bytes(share[:-_CURVE_SIZE]).encapsulate()
        return Encapsulation(
            ciphertext + curve.public_key().public_bytes_raw(), shared + _agree(curve, share)
        )
    except ValueError:
        raise Malformed("the KEM share is not a valid X25519MLKEM768 key") from None


def _agree(ours: X25519PrivateKey, theirs: bytes) -> bytes:
    """Raises `ValueError` for a low-order point, whose result is all zeros."""
    return ours.exchange(X25519PublicKey.from_public_bytes(theirs[-_CURVE_SIZE:]))
