"""Upstream's known-answer sets, for both drafts."""

import hashlib
import json

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from npamp_guard.npamp import kem, schedule, tlv
from npamp_guard.npamp.frames import CONTROL
from npamp_guard.npamp.handshake import Handshake, cert_verify, proves, signing_input
from npamp_guard.npamp.schedule import Role, Transcript
from npamp_guard.npamp.suites import AES_256_GCM, DRAFT_01, DRAFT_02

unhex = bytes.fromhex
FOLDERS = {DRAFT_01: "draft-01", DRAFT_02: "draft-02"}


@pytest.fixture(params=FOLDERS, ids=FOLDERS.get)
def generation(request):
    return request.param


@pytest.fixture
def answers(public_data, generation):
    folder = public_data / "npamp" / FOLDERS[generation]
    return lambda name: json.loads((folder / f"{name}-kat.json").read_bytes())


def key_pair(lattice_seed, curve_seed):
    return kem.KeyPair(
        MLKEM768PrivateKey.from_seed_bytes(unhex(lattice_seed)),
        X25519PrivateKey.from_private_bytes(unhex(curve_seed)),
    )


def test_the_handshake_flow_is_reproduced_byte_for_byte(answers, generation, monkeypatch):
    vector = answers("handshake-flow")
    given, expected = vector["inputs"], vector["expected"]
    frames = {name: unhex(value) for name, value in expected["frames"].items()}
    # Only randomness is replaced. ML-KEM's cannot be seeded, so the vector gives its outcome as an input.
    client_pair = key_pair(given["mlkem768_seed_dz"], given["client_x25519_private"])
    server_curve = X25519PrivateKey.from_private_bytes(unhex(given["server_x25519_private"]))
    outcome = unhex(given["mlkem_shared_secret"]), unhex(given["mlkem_ciphertext"])
    monkeypatch.setattr(kem, "KeyPair", lambda: client_pair)
    monkeypatch.setattr(kem.X25519PrivateKey, "generate", lambda: server_curve)
    monkeypatch.setattr(type(client_pair.lattice.public_key()), "encapsulate", lambda _: outcome)
    identities = {
        role: Ed25519PrivateKey.from_private_bytes(unhex(given[f"{role.name.lower()}_identity_ed25519_seed"]))
        for role in Role
    }
    client, server = (Handshake(role, generation, identities[role], lambda _: True) for role in Role)

    assert client.data_to_send() == frames["client_hello"]
    assert server.receive(frames["client_hello"]) is None
    assert server.data_to_send() == frames["server_hello"] + frames["server_auth"]
    at_client = client.receive(frames["server_hello"] + frames["server_auth"])
    assert client.data_to_send() == frames["client_auth"]
    at_server = server.receive(frames["client_auth"])

    assert at_client.master == at_server.master == unhex(expected["secrets"]["master_secret"])
    assert at_client.peer_key == identities[Role.SERVER].public_key().public_bytes_raw()
    assert at_server.peer_key == identities[Role.CLIENT].public_key().public_bytes_raw()


def test_every_secret_of_the_handshake_flow(answers):
    vector = answers("handshake-flow")
    expected = vector["expected"]
    points = {name: unhex(value) for name, value in expected["transcript"].items()}
    handshake = schedule.handshake_secret(unhex(vector["inputs"]["combined_secret"]))
    master = schedule.master_secret(handshake, points["th_ccv"])
    found = {"handshake_secret": handshake, "master_secret": master}
    for role, early, late in ((Role.CLIENT, "c_hs", "app_c2s"), (Role.SERVER, "s_hs", "app_s2c")):
        secret = found[f"{early}_secret"] = schedule.sender_secret(handshake, role, points["th_kem"])
        assert schedule.finished_key(secret).hex() == expected["finished_keys"][role.name.lower()]
        for name, root in ((early, secret), (late, master)):
            traffic = schedule.traffic_secret(root, role, 0, AES_256_GCM.code, CONTROL)
            found[f"{name}_traffic_secret"] = traffic
            found[f"{name}_key"], found[f"{name}_iv"] = schedule.key_and_iv(traffic)
    assert {name: value.hex() for name, value in found.items()} == expected["secrets"]


def test_transcript(answers):
    vector = answers("transcript")
    transcript, points = Transcript(), []
    for frame in vector["frames"]:
        transcript.add_frame(int(frame["frame_type"], 16), b"")
        for field in frame["tlvs"]:
            points.append(transcript.add(tlv.encode(int(field["type"], 16), unhex(field["value"]))).hex())
    cuts = {"th_kem": 9, "th_sid": 10, "th_scv": 11, "th_cid": 13, "th_ccv": 14}
    assert {name: points[index] for name, index in cuts.items()} == vector["expected_transcript_points"]
    assert Transcript().add(b"abc").hex() == vector["fips180_4_sha256_abc"]["digest"]


@pytest.mark.parametrize(("role", "point"), [(Role.CLIENT, "th_cid"), (Role.SERVER, "th_sid")])
def test_cert_verify(answers, generation, role, point):
    vector, name = answers("certverify"), role.name.lower()
    given, expected = vector["npamp_inputs"], vector["expected"]
    public_key, transcript = unhex(given[f"{name}_pub"]), unhex(given[point])
    signed = signing_input(generation, role, transcript)
    value = cert_verify(Ed25519PrivateKey.from_private_bytes(unhex(given[f"{name}_seed"])), signed)

    assert signed.hex() == expected[f"signing_input_{name}"]
    assert value.hex() == expected[f"certverify_value_{name}"]
    assert proves(value, public_key, signed)
    assert not proves(value, public_key, signing_input(generation, role.other, transcript))
    assert not proves(value, public_key, signing_input(generation, role, bytes(32)))
    assert not proves(b"\x09\x06" + value[2:], public_key, signed)
    for anchor in (vector["rfc8032_ed25519"][case] for case in ("test1", "test2")):
        identity = Ed25519PrivateKey.from_private_bytes(unhex(anchor["seed"]))
        assert cert_verify(identity, unhex(anchor["message"]))[2:].hex() == anchor["signature"]


def test_finished(answers):
    vector = answers("finished")
    given = vector["npamp_inputs"]
    for name, point in (("client", "th_ccv"), ("server", "th_scv")):
        mac = schedule.finished(unhex(given[f"finished_key_{name}"]), unhex(given[point]))
        assert mac.hex() == vector["expected"][f"verify_data_{name}"]
    for anchor in (vector["rfc4231_hmac_sha256"][case] for case in ("tc1", "tc2")):
        assert schedule.finished(unhex(anchor["key"]), unhex(anchor["data"])).hex() == anchor["hmac_sha256"]


def test_key_schedule(answers):
    """The set has no N-PAMP outputs. It anchors an oracle in RFC 8448, which then judges the schedule."""
    vector = answers("key-schedule")
    rfc5869, rfc8448, given = vector["rfc5869_tc1"], vector["rfc8448_expand_label"], vector["npamp_inputs"]

    def oracle(secret, label, context=b"", length=32):
        info = length.to_bytes(2) + bytes([len(label)]) + label + bytes([len(context)]) + context
        return schedule.expand(secret, info, length)

    # HMAC pads a short key with zeros, so this salt is the RFC's.
    assert (
        schedule.extract(unhex(rfc5869["salt"]).ljust(32, b"\0"), unhex(rfc5869["ikm"])).hex()
        == rfc5869["prk"]
    )
    assert (
        schedule.expand(unhex(rfc5869["prk"]), unhex(rfc5869["info"]), rfc5869["L"]).hex() == rfc5869["okm"]
    )
    tls_secret = unhex(rfc8448["client_handshake_traffic_secret"])
    assert oracle(tls_secret, b"tls13 key", length=16).hex() == rfc8448["write_key"]
    assert oracle(tls_secret, b"tls13 iv", length=12).hex() == rfc8448["write_iv"]
    assert oracle(tls_secret, b"tls13 finished").hex() == rfc8448["finished_key"]

    handshake = schedule.handshake_secret(unhex(given["ikm_mlkem_ss"] + given["ikm_x25519_ss"]))
    early, late = unhex(given["th_kem"]), unhex(given["th_ccv"])
    assert schedule.sender_secret(handshake, Role.CLIENT, early) == oracle(handshake, b"n-pamp c hs", early)
    assert schedule.sender_secret(handshake, Role.SERVER, early) == oracle(handshake, b"n-pamp s hs", early)
    assert schedule.master_secret(handshake, late) == oracle(handshake, b"n-pamp master", late)
    assert schedule.finished_key(handshake) == oracle(handshake, b"n-pamp finished")
    assert schedule.ratcheted(handshake, 7) == oracle(handshake, b"n-pamp master ratchet", (7).to_bytes(8))
    fresh = hashlib.sha512(b"re-KEM").digest()
    mixed = schedule.finished(handshake, fresh)  # HKDF-Extract is an HMAC keyed by the salt
    assert schedule.rekeyed(handshake, fresh, late) == oracle(mixed, b"n-pamp master ratchet rekem", late)


@pytest.mark.parametrize("generation", [DRAFT_01], ids=FOLDERS.get)  # draft-02 did not change this set
def test_kem_wire_order(answers):
    vector = answers("kem-wire")
    lattice, curve = vector["mlkem768_keygen"], vector["x25519_rfc7748_6_1"]
    pair = key_pair(lattice["d"] + lattice["z"], curve["alice_private"])
    secret, ciphertext = pair.lattice.public_key().encapsulate()

    assert pair.share() == unhex(lattice["ek"] + curve["alice_public"])
    assert pair.decapsulate(ciphertext + unhex(curve["bob_public"])) == secret + unhex(curve["shared_secret"])
    answer = kem.encapsulate(pair.share())
    assert len(answer.ciphertext) == vector["wire_layout"]["kem_ciphertext_len"]
    assert pair.decapsulate(answer.ciphertext) == answer.shared
