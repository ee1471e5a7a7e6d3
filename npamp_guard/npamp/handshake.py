"""The four-frame handshake, for either role (binding §1 and §6; core, "State Machine").

    client ── CLIENT_HELLO ──────────────▶ server
           ◀─ SERVER_HELLO, SERVER_AUTH ──
           ── CLIENT_AUTH ───────────────▶

Nothing acknowledges CLIENT_AUTH, so a client cannot tell from the handshake that it was let in.
"""

import hmac
from collections.abc import Callable

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Struct

from npamp_guard.npamp import control, kem, negotiation, schedule, tlv
from npamp_guard.npamp.errors import ErrorCode, ProtocolError, UnknownKey, Violation
from npamp_guard.npamp.frames import CONTROL, SEALED, Frame, FrameReader, FrameType, cleartext
from npamp_guard.npamp.limits import MAX_HANDSHAKE_FRAME
from npamp_guard.npamp.records import traffic_key
from npamp_guard.npamp.schedule import Role, Transcript
from npamp_guard.npamp.suites import ED25519, Aead, Generation
from npamp_guard.npamp.tlv import Tag

_AUTH_LAYOUT = (Tag.IDENTITY_KEY, Tag.CERT_VERIFY, Tag.FINISHED)
_AUTH_FRAME = {Role.CLIENT: FrameType.CLIENT_AUTH, Role.SERVER: FrameType.SERVER_AUTH}
_SCHEME = ED25519.to_bytes(2)


class Aborted(ProtocolError):
    """The peer sent ERROR in place of its AUTH frame."""


class Established(Struct, frozen=True):
    """What a finished handshake leaves. `reader` may already hold the peer's next frames."""

    role: Role
    generation: Generation
    aead: Aead
    peer_key: bytes
    master: bytes
    reader: FrameReader

    def __repr__(self) -> str:
        return f"<Established {self.role.name}>"  # without the secret


def signing_input(generation: Generation, signer: Role, transcript: bytes) -> bytes:
    context = f"N-PAMP/{generation.number}, {signer.name.lower()} CertificateVerify"
    return b" " * 64 + context.encode() + b"\0" + transcript


def cert_verify(identity: Ed25519PrivateKey, signed: bytes) -> bytes:
    return _SCHEME + identity.sign(signed)


def proves(value: bytes, public_key: bytes, signed: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(value[len(_SCHEME) :], signed)
    except (InvalidSignature, ValueError):
        return False
    return value.startswith(_SCHEME)


class _Authentication:
    """The two AUTH frames, which differ only in their sender."""

    def __init__(
        self, generation: Generation, aead: Aead, hellos: tuple[bytes, bytes], shared: bytes
    ) -> None:
        self.aead = aead
        self._generation = generation
        self._transcript = Transcript()
        self._transcript.add_frame(FrameType.CLIENT_HELLO, hellos[0])
        self._point = self._transcript.add_frame(FrameType.SERVER_HELLO, hellos[1])
        self._secret = schedule.handshake_secret(shared)
        secrets = {role: schedule.sender_secret(self._secret, role, self._point) for role in Role}
        self._finished_keys = {role: schedule.finished_key(secrets[role]) for role in Role}
        self.keys = {role: traffic_key(secrets[role], role, aead) for role in Role}

    def write(self, sender: Role, identity: Ed25519PrivateKey) -> bytes:
        public_key = identity.public_key().public_bytes_raw()
        signature = cert_verify(identity, self._introduce(sender, public_key))
        fields = (public_key, signature, self._conclude(sender, signature))
        return self.keys[sender].seal(_AUTH_FRAME[sender], b"".join(map(tlv.encode, _AUTH_LAYOUT, fields)))

    def read(self, sender: Role, frame: Frame) -> bytes:
        """The key that the sender proved it holds."""
        if frame.type not in (_AUTH_FRAME[sender], FrameType.ERROR) or frame.flags != SEALED:
            raise Violation(ErrorCode.UNEXPECTED_MESSAGE, f"expected a sealed {_AUTH_FRAME[sender].name}")
        plaintext = self.keys[sender].open(frame)
        if plaintext is None:
            raise Violation(ErrorCode.DECRYPT_FAILED, "the peer's AUTH frame does not open")
        if frame.type == FrameType.ERROR:
            raise Aborted(control.describe_error(plaintext))
        public_key, signature, mac = tlv.values(plaintext, _AUTH_LAYOUT)
        if not proves(signature, public_key, self._introduce(sender, public_key)):
            raise Violation(ErrorCode.DECRYPT_FAILED, "the peer's signature is wrong")
        if not hmac.compare_digest(mac, self._conclude(sender, signature)):
            raise Violation(ErrorCode.DECRYPT_FAILED, "the peer's Finished is wrong")
        return public_key

    def master(self) -> bytes:
        return schedule.master_secret(self._secret, self._point)

    def _introduce(self, sender: Role, public_key: bytes) -> bytes:
        """What the sender signs."""
        point = self._transcript.add_frame(_AUTH_FRAME[sender], tlv.encode(Tag.IDENTITY_KEY, public_key))
        return signing_input(self._generation, sender, point)

    def _conclude(self, sender: Role, signature: bytes) -> bytes:
        """The sender's Finished. The master secret is bound to the same point as the client's."""
        self._point = self._transcript.add(tlv.encode(Tag.CERT_VERIFY, signature))
        mac = schedule.finished(self._finished_keys[sender], self._point)
        self._transcript.add(tlv.encode(Tag.FINISHED, mac))
        return mac


class Handshake:
    """Feed it to `receive`, and send what `data_to_send` gives, also after an error.

    `trusts` is asked once, about a key that the peer has proved. A client asks before it shows its own.
    """

    def __init__(
        self, role: Role, generation: Generation, identity: Ed25519PrivateKey, trusts: Callable[[bytes], bool]
    ) -> None:
        self._role = role
        self._generation = generation
        self._identity = identity
        self._trusts = trusts
        self._reader = FrameReader()
        self._outgoing = b""
        self._authentication: _Authentication | None = None
        if role is Role.CLIENT:
            self._key_pair = kem.KeyPair()
            self._offer = negotiation.offer(self._key_pair.share())
            self._outgoing = cleartext(FrameType.CLIENT_HELLO, self._offer)

    @property
    def keyed(self) -> bool:
        """Whether both hello frames have passed."""
        return self._authentication is not None

    def data_to_send(self) -> bytes:
        data, self._outgoing = self._outgoing, b""
        return data

    def receive(self, data: bytes) -> Established | None:
        """Raises `ProtocolError`, after which the handshake is over."""
        self._reader.feed(data)
        try:
            while frame := self._reader.take(MAX_HANDSHAKE_FRAME):
                if frame.channel != CONTROL or frame.sequence != 0:
                    raise Violation(ErrorCode.UNEXPECTED_MESSAGE, "a frame that is not part of the handshake")
                if self._authentication is not None:
                    return self._authenticate(self._authentication, frame)
                if self._role is Role.CLIENT:
                    self._read_server_hello(_hello(frame, FrameType.SERVER_HELLO))
                else:
                    self._answer_client_hello(_hello(frame, FrameType.CLIENT_HELLO))
        except (UnknownKey, Aborted):
            raise  # a stranger is told nothing, and an ERROR is never answered
        except ProtocolError as error:
            if self._authentication is not None:
                key = self._authentication.keys[self._role]
                self._outgoing += key.seal(FrameType.ERROR, control.error_body(error))
            raise
        return None

    def _read_server_hello(self, selection: bytes) -> None:
        aead, ciphertext = negotiation.read_selection(selection)
        shared = self._key_pair.decapsulate(ciphertext)
        self._authentication = _Authentication(self._generation, aead, (self._offer, selection), shared)

    def _answer_client_hello(self, offer: bytes) -> None:
        aead, share = negotiation.read_offer(offer)
        ciphertext, shared = kem.encapsulate(share)
        selection = negotiation.selection(aead, ciphertext)
        self._authentication = _Authentication(self._generation, aead, (offer, selection), shared)
        self._outgoing += cleartext(FrameType.SERVER_HELLO, selection)
        self._outgoing += self._authentication.write(Role.SERVER, self._identity)

    def _authenticate(self, authentication: _Authentication, frame: Frame) -> Established:
        peer_key = authentication.read(self._role.other, frame)
        if not self._trusts(peer_key):
            raise UnknownKey(peer_key)
        if self._role is Role.CLIENT:
            self._outgoing += authentication.write(Role.CLIENT, self._identity)
        master = authentication.master()
        return Established(self._role, self._generation, authentication.aead, peer_key, master, self._reader)


def _hello(frame: Frame, expected: FrameType) -> bytes:
    if frame.type != expected or frame.flags:
        raise Violation(ErrorCode.UNEXPECTED_MESSAGE, f"expected {expected.name}")
    return bytes(frame.payload)
