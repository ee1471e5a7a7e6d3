"""A peer that sends exactly what a test tells it to, with good keys, and answers nothing by itself."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from npamp_guard.npamp import cbor
from npamp_guard.npamp.connection import Connection
from npamp_guard.npamp.frames import CONTROL, TAG_SIZE, FrameReader, FrameType, assemble, prefix_for
from npamp_guard.npamp.handshake import Established, Handshake
from npamp_guard.npamp.records import Direction
from npamp_guard.npamp.schedule import Role
from npamp_guard.npamp.suites import AES_256_GCM, DRAFT_02

REQUEST, RESPONSE = 0x0100, 0x0101
IDENTITIES = {role: Ed25519PrivateKey.from_private_bytes(bytes([role + 1]) * 32) for role in Role}
KEYS = {role: identity.public_key().public_bytes_raw() for role, identity in IDENTITIES.items()}


def handshake(role, generation=DRAFT_02, trusts=None):
    return Handshake(role, generation, IDENTITIES[role], trusts or KEYS[role.other].__eq__)


def established(role, generation=DRAFT_02):
    return Established(role, generation, AES_256_GCM, KEYS[role.other], bytes(range(32)), FrameReader())


def error_code(frame):
    channel, frame_type, body = frame
    assert (channel, frame_type) == (CONTROL, FrameType.ERROR)
    fields = cbor.decode(body)
    assert fields[2] == b""
    return fields[1]


class Script:
    def __init__(self, established):
        self.sending = Direction(established.master, established.role, established.aead)
        self.receiving = Direction(established.master, established.role.other, established.aead)
        self.reader = established.reader

    def frame(self, channel, frame_type, body=b"", flags=2):
        key = self.sending.keys[channel]
        prefix = prefix_for(flags, frame_type, channel, key.sequence, len(body) + TAG_SIZE)
        return assemble(prefix, key.encrypt(prefix, body))

    def read(self, data):
        """Channel, type and plaintext of each frame. It follows key updates, and all must open."""
        self.reader.feed(data)
        found = []
        while frame := self.reader.take():
            plaintext = self.receiving.keys[frame.channel].open(frame)
            assert plaintext is not None
            if frame.type == FrameType.KEY_UPDATE:
                self.receiving.update(frame.channel)
            found.append((frame.channel, frame.type, plaintext))
        return found


class Dialogue(Script):
    """A script, and the real `Connection` that it talks to."""

    def __init__(self, generation=DRAFT_02, flow_control=False, **limits):
        super().__init__(established(Role.CLIENT, generation))
        self.us = Connection(established(Role.SERVER, generation), flow_control=flow_control, **limits)

    def say(self, *frame, **options):
        return self.us.receive(self.frame(*frame, **options))

    def hear(self):
        return self.read(self.us.data_to_send())
