"""CLIENT_HELLO and SERVER_HELLO (core, "Profile Negotiation"). Only the Standard profile is spoken."""

from npamp_guard.npamp import kem, tlv
from npamp_guard.npamp.errors import Incompatible, Malformed
from npamp_guard.npamp.suites import AEADS, AES_256_GCM, ED25519, X25519_MLKEM768, Aead, Profile
from npamp_guard.npamp.tlv import Tag

_OFFER = (Tag.PROFILE_OFFER, Tag.KEM_OFFER, Tag.SIG_OFFER, Tag.AEAD_OFFER, Tag.KEM_SHARE)
_SELECTION = (Tag.PROFILE_SELECT, Tag.KEM_SELECT, Tag.SIG_SELECT, Tag.AEAD_SELECT, Tag.KEM_CIPHERTEXT)


def offer(share: bytes) -> bytes:
    return b"".join(map(tlv.encode, _OFFER, [*_standard(AES_256_GCM), share]))


def selection(aead: Aead, ciphertext: bytes) -> bytes:
    return b"".join(map(tlv.encode, _SELECTION, [*_standard(aead), ciphertext]))


def read_offer(payload: bytes) -> tuple[Aead, bytes]:
    """The AEAD to use, and the client's KEM share."""
    profiles, kems, signatures, aeads, share = tlv.values(payload, _OFFER, known=Tag)
    _require_standard(profiles, "offers only")
    if X25519_MLKEM768 not in _codes(kems) or len(share) != kem.SHARE_SIZE:
        raise Incompatible("the peer offers no X25519MLKEM768 share, which the Standard profile needs")
    if ED25519 not in _codes(signatures):
        raise Incompatible("the peer does not offer Ed25519, which the Standard profile needs")
    for aead in AEADS:
        if aead.code in _codes(aeads):
            return aead, share
    raise Incompatible("the peer offers neither AES-256-GCM nor ChaCha20-Poly1305")


def read_selection(payload: bytes) -> tuple[Aead, bytes]:
    """The AEAD to use, and the server's KEM ciphertext."""
    *selected, ciphertext = tlv.values(payload, _SELECTION, known=Tag)
    _require_standard(selected[0], "selected")
    if selected != _standard(AES_256_GCM):
        raise Incompatible("the peer selected an algorithm that was not offered")
    return AES_256_GCM, ciphertext


def _standard(aead: Aead) -> list[bytes]:
    return [
        bytes([Profile.STANDARD]),
        X25519_MLKEM768.to_bytes(2),
        ED25519.to_bytes(2),
        aead.code.to_bytes(2),
    ]


def _require_standard(profiles: bytes, verb: str) -> None:
    if Profile.STANDARD not in profiles:
        names = " or ".join(profile.name.title() for profile in Profile if profile in profiles)
        which = f"the {names}" if names else "an unknown"
        raise Incompatible(f"the peer {verb} {which} profile, and only Standard is supported")


def _codes(value: bytes) -> list[int]:
    if len(value) % 2:
        raise Malformed("a list of two-octet code points has an odd length")
    return [int.from_bytes(value[at : at + 2]) for at in range(0, len(value), 2)]
