"""The groups of upstream's conformance corpus that concern a Bridge proxy. See docs/conformance.md."""

import json

import pytest

from npamp_guard.npamp import frames, schedule, tlv
from npamp_guard.npamp.bridge import envelope
from npamp_guard.npamp.errors import ProtocolError
from npamp_guard.npamp.frames import Frame, FrameReader
from npamp_guard.npamp.records import TrafficKey
from npamp_guard.npamp.schedule import Role
from npamp_guard.npamp.suites import AES_256_GCM

unhex = bytes.fromhex


def key_at(key, iv, sequence=0):
    traffic = TrafficKey(AES_256_GCM, unhex(key), unhex(iv), channel=0)
    traffic.sequence = int(sequence)
    return traffic


def opened(key, prefix, sealed):
    plaintext = key.open(Frame(frames.SEALED, 0, 0, key.sequence, prefix, unhex(sealed)))
    return None if plaintext is None else {"pt": plaintext.hex()}


def prefix_of(given, length):
    return frames.prefix_for(given["flags"], given["frameType"], given["channel"], given["seq"], length)


def header_decode(given):
    reader = FrameReader()
    reader.feed(unhex(given["frame"]))
    frame = reader.take()
    again = frames.assemble(frame.prefix, b"")
    return {
        "magic": frame.prefix[:4].decode(),
        "ver": frame.prefix[4] >> 4,
        "flags": frame.flags,
        "frameType": frame.type,
        "channel": frame.channel,
        "seq": frame.sequence,
        "payloadLength": len(frame.payload),
        "crc32c": again[21:25].hex(),
        "reservedZero": not any(again[25:]),
    }


def header_encode(given):
    return {"frame": frames.assemble(prefix_of(given, given["payloadLength"]), b"").hex()}


def crc32c(given):
    return {"crc32c": frames.assemble(unhex(given["octets"]), b"")[21:25].hex()}


def tlv_decode(given):
    [field] = tlv.decode(unhex(given["tlv"]))
    return {"type": field.tag, "length": len(field.value), "value": field.value.hex()}


def tlv_encode(given):
    return {"tlv": tlv.encode(given["type"], unhex(given["value"])).hex()}


def aead_seal(given):
    return {
        "sealed": key_at(given["key"], given["nonce"]).encrypt(unhex(given["aad"]), unhex(given["pt"])).hex()
    }


def aead_open(given):
    return opened(key_at(given["key"], given["nonce"]), unhex(given["aad"]), given["sealed"])


def hkdf_expand(given):
    return {"okm": schedule.expand(unhex(given["prk"]), unhex(given["info"]), given["length"]).hex()}


def hkdf_expand_label(given):
    secret, context = unhex(given["secret"]), unhex(given["context"])
    return {"out": schedule.expand_label(secret, given["label"], context, given["length"]).hex()}


def keys_derive_traffic(given):
    context = Role(given["dir"]), given["epoch"], given["suite"], given["channel"]
    key, iv = schedule.key_and_iv(schedule.traffic_secret(unhex(given["master"]), *context))
    return {"key": key.hex(), "iv": iv.hex()}


def nonce_derive(given):
    return {"nonce": key_at("00" * 32, given["iv"], given["seq"]).nonce().hex()}


# These two groups leave the tag out of the length in the associated data. The handshake-flow vectors, the
# SDK and draft-02 count it, and so does `TrafficKey.seal`; here the prefix is built the corpus's way.
def frame_seal(given):
    key, plaintext = key_at(given["key"], given["iv"], given["seq"]), unhex(given["pt"])
    return {"sealed": key.encrypt(prefix_of(given, len(plaintext)), plaintext).hex()}


def frame_open(given):
    prefix = prefix_of(given, len(unhex(given["sealed"])) - frames.TAG_SIZE)
    return opened(key_at(given["key"], given["iv"], given["seq"]), prefix, given["sealed"])


def envelope_decode(given):
    frame = envelope.decode(given["frameType"], unhex(given["payload"]))
    return {
        "protocol_id": frame.protocol,
        "message_kind": envelope.MESSAGE_KINDS[frame.type],
        "content_type": frame.content_type,
        "flags": frame.flags,
        "final": bool(frame.flags & envelope.FINAL),
        "corr": frame.correlation.hex(),
        "method": frame.method.decode(),
        "safety": frame.label and {"effect": frame.label.effect, "scope": frame.label.scope.decode()},
        "foreign": frame.message.hex(),
    }


def envelope_encode(given):
    fields, safety = given["fields"], given["fields"]["safety"]
    frame = envelope.Frame(
        envelope.FrameType(fields["frameType"]),
        fields["protocol_id"],
        unhex(fields["corr"]),
        unhex(fields["foreign"]),
        envelope.ContentType(fields["content_type"]),
        fields["method"].encode(),
        safety and envelope.SafetyLabel(safety["effect"], safety["scope"].encode()),
        flags=fields["flags"],
    )
    return {"payload": envelope.encode(frame).hex()}


def correlate(given):
    request, reply = (
        envelope.decode(given[f"{role}FrameType"], unhex(given[f"{role}Payload"]))
        for role in ("request", "reply")
    )
    return {"match": reply.type not in envelope.ASKING and reply.correlation == request.correlation}


GROUPS = {
    "header.decode": (header_decode, 5),
    "header.encode": (header_encode, 1),
    "crc32c": (crc32c, 1),
    "tlv.decode": (tlv_decode, 2),
    "tlv.encode": (tlv_encode, 5),
    "aead.seal": (aead_seal, 39),
    "aead.open": (aead_open, 40),
    "hkdf.expand": (hkdf_expand, 163),
    "hkdf.expand_label": (hkdf_expand_label, 6),
    "keys.derive_traffic": (keys_derive_traffic, 5),
    "nonce.derive": (nonce_derive, 5),
    "frame.seal": (frame_seal, 3),
    "frame.open": (frame_open, 6),
    "bridge.envelope.decode": (envelope_decode, 16),
    "bridge.envelope.encode": (envelope_encode, 6),
    "bridge.correlate": (correlate, 3),
}


@pytest.mark.parametrize("group", GROUPS)
def test_every_case_of(group, public_data):
    corpus = json.loads((public_data / "npamp/draft-01/conformance-corpus.json").read_bytes())
    [cases] = [found["tests"] for found in corpus["testGroups"] if found["op"] == group]
    run, count = GROUPS[group]
    assert len(cases) == count
    for case in cases:
        try:
            result = run(case["in"])
        except (ProtocolError, ValueError):  # the second is for a length or IV that no peer can choose
            result = None
        assert result == (case["expected"] if case["result"] == "valid" else None), case["comment"]
