import pytest

from npamp_guard.npamp import handshake as handshake_module
from npamp_guard.npamp import kem, negotiation, schedule, tlv
from npamp_guard.npamp.errors import (
    BrokenFraming,
    ErrorCode,
    Incompatible,
    Malformed,
    ProtocolError,
    UnknownKey,
    Violation,
)
from npamp_guard.npamp.frames import (
    BRIDGE,
    HEADER_SIZE,
    FrameReader,
    FrameType,
    assemble,
    cleartext,
    prefix_for,
)
from npamp_guard.npamp.handshake import Aborted
from npamp_guard.npamp.schedule import Role
from npamp_guard.npamp.suites import AES_256_GCM, CHACHA20_POLY1305, DRAFT_01, DRAFT_02, GENERATIONS
from npamp_guard.npamp.tlv import Tag
from tests.npamp.scripted import KEYS, REQUEST, handshake


def complete(client, server):
    server.receive(client.data_to_send())
    return client.receive(server.data_to_send()), server.receive(client.data_to_send())


def changed(payload, **values):
    return b"".join(tlv.encode(tag, values.get(Tag(tag).name, value)) for tag, value in tlv.decode(payload))


def hello(**values):
    return cleartext(FrameType.CLIENT_HELLO, changed(negotiation.offer(kem.KeyPair().share()), **values))


def frames_in(data):
    reader = FrameReader()
    reader.feed(data)
    return list(iter(reader.take, None))


@pytest.mark.parametrize("generation", GENERATIONS, ids=lambda generation: generation.alpn)
def test_both_sides_learn_the_other_key_and_one_fresh_secret(generation):
    client, server = complete(*(handshake(role, generation) for role in Role))
    again, _ = complete(*(handshake(role, generation) for role in Role))
    assert (client.peer_key, server.peer_key) == (KEYS[Role.SERVER], KEYS[Role.CLIENT])
    assert client.master == server.master != again.master
    assert repr(client.master) not in repr(client)


def test_a_signature_of_one_generation_is_worthless_in_the_other():
    with pytest.raises(Violation, match="signature is wrong"):
        complete(handshake(Role.CLIENT, DRAFT_02), handshake(Role.SERVER, DRAFT_01))


def test_a_client_does_not_show_its_key_to_a_server_that_it_has_not_pinned():
    client = handshake(Role.CLIENT, trusts=lambda _: False)
    with pytest.raises(UnknownKey, match=KEYS[Role.SERVER].hex()):
        complete(client, handshake(Role.SERVER))
    assert client.data_to_send() == b""


def test_an_unknown_client_is_sent_nothing_more():
    server = handshake(Role.SERVER, trusts=lambda _: False)
    with pytest.raises(UnknownKey):
        complete(handshake(Role.CLIENT), server)
    assert server.data_to_send() == b""


@pytest.mark.parametrize(("module", "name"), [(handshake_module, "cert_verify"), (schedule, "finished")])
def test_a_key_that_is_claimed_but_not_proved_is_never_looked_up(module, name, monkeypatch):
    asked = []
    client, server = handshake(Role.CLIENT), handshake(Role.SERVER, trusts=asked.append)
    server.receive(client.data_to_send())
    honest = getattr(module, name)
    write = handshake_module._Authentication.write

    def lie(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, lambda key, data: honest(key, data + b"!"))
            return write(*arguments)

    monkeypatch.setattr(handshake_module._Authentication, "write", lie)
    client.receive(server.data_to_send())
    with pytest.raises(Violation) as failure:
        server.receive(client.data_to_send())
    assert failure.value.code is ErrorCode.DECRYPT_FAILED and asked == []
    [error] = frames_in(server.data_to_send())
    assert (error.type, error.sequence) == (FrameType.ERROR, 1)  # SERVER_AUTH has used nonce 0


def test_a_client_reports_a_failed_authentication_and_the_report_is_not_answered():
    client, server = handshake(Role.CLIENT), handshake(Role.SERVER)
    server.receive(client.data_to_send())
    flight = server.data_to_send()
    with pytest.raises(Violation, match="decrypt_failed"):
        client.receive(flight[:-1] + bytes([flight[-1] ^ 1]))
    with pytest.raises(Aborted, match="the peer reported decrypt_failed"):
        server.receive(client.data_to_send())
    assert server.data_to_send() == b""


@pytest.mark.parametrize("flight", range(3))
def test_a_changed_octet_anywhere_ends_the_handshake(flight):
    for place in range(0, 1260 if flight < 2 else 190, 23):
        sides = [handshake(Role.CLIENT), handshake(Role.SERVER)]
        with pytest.raises(ProtocolError):
            for number in range(3):
                data = bytearray(sides[number % 2].data_to_send())
                data[place if number == flight else 0] ^= number == flight
                sides[1 - number % 2].receive(bytes(data))


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"PROFILE_OFFER": b"\x02"}, "only the High profile, and only Standard is supported"),
        ({"PROFILE_OFFER": b"\x03\x02", "KEM_SHARE": bytes(1665)}, "only the High or Sovereign profile"),
        ({"PROFILE_OFFER": b""}, "an unknown profile"),
        ({"KEM_OFFER": b"\x11\xed"}, "X25519MLKEM768"),
        ({"KEM_OFFER": b"\x11\xed\x11\xec", "KEM_SHARE": bytes(1665)}, "X25519MLKEM768"),
        ({"SIG_OFFER": b"\x09\x06"}, "Ed25519"),
        ({"AEAD_OFFER": b"\x01\x00\x01\x00"}, "AES-256-GCM"),
    ],
)
def test_an_offer_that_cannot_be_met_is_refused_by_name_and_without_a_frame(values, reason):
    server = handshake(Role.SERVER)
    with pytest.raises(Incompatible, match=reason):
        server.receive(hello(**values))
    assert server.data_to_send() == b""


@pytest.mark.parametrize(
    ("values", "extra", "aead"),
    [
        ({"PROFILE_OFFER": b"\x03\x02\x01", "AEAD_OFFER": b"\0\2\0\1"}, b"", AES_256_GCM),
        ({"AEAD_OFFER": b"\0\2"}, b"", CHACHA20_POLY1305),
        ({}, tlv.encode(0x7777, b"an extension"), AES_256_GCM),
    ],
    ids=["several profiles", "only ChaCha20", "an unknown TLV"],
)
def test_wider_offers_are_met(values, extra, aead, monkeypatch):
    offer = negotiation.offer
    monkeypatch.setattr(negotiation, "offer", lambda share: changed(offer(share), **values) + extra)
    monkeypatch.setattr(negotiation, "read_selection", lambda payload: (aead, tlv.decode(payload)[-1].value))
    client, server = complete(handshake(Role.CLIENT), handshake(Role.SERVER))
    assert server.aead is aead and client.master == server.master


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ({"PROFILE_SELECT": b"\x02"}, Incompatible),
        ({"AEAD_SELECT": b"\0\2"}, Incompatible),
        ({"KEM_CIPHERTEXT": bytes(1120)}, Malformed),  # a low-order point
        ({"KEM_CIPHERTEXT": b"short"}, Malformed),
    ],
)
def test_a_selection_that_was_not_offered_or_cannot_be_used_is_refused(values, error):
    client = handshake(Role.CLIENT)
    client.data_to_send()
    selection = changed(negotiation.selection(AES_256_GCM, b""), **values)
    with pytest.raises(error):
        client.receive(cleartext(FrameType.SERVER_HELLO, selection))
    assert client.data_to_send() == b""


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (lambda: hello(KEM_SHARE=kem.KeyPair().share()[:-32] + bytes(32)), Malformed),
        (lambda: hello(KEM_SHARE=b"\xff" * 1216), Malformed),
        (lambda: hello(KEM_OFFER=b"\x11"), Malformed),
        (lambda: cleartext(FrameType.CLIENT_HELLO, hello()[HEADER_SIZE:] + b"\x80\1\0\0"), Violation),
        (lambda: hello() + hello(), Violation),
        (lambda: cleartext(FrameType.CLIENT_AUTH, b""), Violation),
        (lambda: hello() + assemble(prefix_for(2, REQUEST, BRIDGE, 0, 16), bytes(16)), Violation),
        (lambda: assemble(prefix_for(0, FrameType.CLIENT_HELLO, 0, 0, 1 << 20), b""), BrokenFraming),
        (lambda: b"GET / HTTP/1.1\r\nHost: example.com\r\n\r\n", BrokenFraming),
    ],
    ids=[
        *("low-order point", "bad lattice key", "odd list", "critical TLV", "repeated hello"),
        *("skipped hello", "early request", "huge hello", "HTTP"),
    ],
)
def test_a_server_ends_a_deviant_handshake(data, error):
    with pytest.raises(error):
        handshake(Role.SERVER).receive(data())
