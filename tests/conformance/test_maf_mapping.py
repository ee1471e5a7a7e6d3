"""NPAMP-MAP-MSAGENTFW §10, clause by clause, on the frames between two guards."""

import json

import httpx
import pytest

from npamp_guard.npamp.records import traffic_key
from npamp_guard.npamp.schedule import Role
from npamp_guard.npamp.suites import AES_256_GCM
from tests.harness import ALLOW_ALL, effects, rpc_request, tool_call
from tests.tunnel.stranger import (
    A2A,
    AGUI,
    DATA,
    DESTRUCTIVE,
    END,
    ERROR,
    HTTP,
    KINDS,
    LINK,
    MCP,
    NOT_DELIVERED,
    OPAQUE,
    READ_ONLY,
    REQUEST,
    SAFETY_POLICY,
    UNSUPPORTED,
    WRITE,
    Wire,
    rpc_frame,
    until,
)

MESSAGE = {"message": {"messageId": "m", "role": "user", "parts": [{"kind": "text", "text": "hi"}]}}
EXPERIMENTS = ["agui", "opaque"]


@pytest.fixture
def replay(public_data, lab):
    """Sends a recorded exchange of a MAF client and host through a pair. Returns it, and its frames."""

    async def play(pair, file, having):
        lines = (public_data / "traffic" / f"{file}.jsonl").read_text().splitlines()
        recorded = next(each for each in map(json.loads, lines) if having in each["request_body"])
        kind = {name.lower(): value for name, value in recorded["response_headers"].items()}["content-type"]

        def answer(exchange):
            exchange.start(recorded["status"], {"Content-Type": kind})
            exchange.send(recorded["response_body"])

        url = lab.raw(answer).origin + httpx.URL(recorded["url"]).path
        headers = {name: value for name, value in recorded["request_headers"].items() if name != "Host"}
        up, down = len(pair.tap.up), len(pair.tap.down)
        async with pair.ingress.client(httpx.AsyncClient) as client:
            response = await client.post(url, content=recorded["request_body"], headers=headers)
        assert response.text == recorded["response_body"]
        [request] = pair.tap.standard(pair.tap.up[up:])
        return recorded, request, pair.tap.standard(pair.tap.down[down:])

    return play


async def test_1_each_surface_rides_its_own_mapping(tapped, replay):
    pair = await tapped(ALLOW_ALL, carries=EXPERIMENTS)
    for file, method, protocol in (
        ("a2a-jsonrpc", "message/send", A2A),
        ("mcp-2026-07-28", "tools/call", MCP),
    ):
        recorded, request, _ = await replay(pair, file, f'"{method}"')
        assert (request.protocol, request.method, request.content) == (protocol, method, 1)
        assert request.body == recorded["request_body"].encode()

    recorded, request, _ = await replay(pair, "openai-chat", '"messages"')
    assert (request.protocol, request.cbor[9]) == (HTTP, recorded["request_body"].encode())

    recorded, request, (*events, end) = await replay(pair, "agui", '"messages"')
    assert (request.protocol, request.method, end.type) == (AGUI, "run", END)
    assert [(wire.type, wire.control[2]) for wire in events] == [(DATA, n + 1) for n in range(len(events))]
    assert events[0].json["type"] == "RUN_STARTED"


@pytest.mark.parametrize("carries", [[], EXPERIMENTS], ids=["no agreement", "agreement"])
async def test_2_mcp_and_a2a_keep_their_ids_and_experiments_need_agreement(tapped, lab, carries):
    pair, server = await tapped(ALLOW_ALL, carries=carries), lab.raw()
    async with pair.ingress.client(httpx.AsyncClient) as client:
        await client.post(f"{server.origin}/mcp", **tool_call("any"))
        send = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": MESSAGE}
        await client.post(f"{server.origin}/a2a", json=send)
        await client.post(f"{server.origin}/ui", json={"threadId": "t", "runId": "r", "messages": []})
        await client.post(f"{server.origin}/blob", content=b"\0\1", headers={"Content-Type": "image/png"})
    rest = [AGUI, OPAQUE] if carries else [HTTP, HTTP]
    assert [wire.protocol for wire in pair.tap.standard(pair.tap.up)] == [MCP, A2A, *rest]


async def test_3_nothing_but_protocol_id_says_what_a_frame_is(egress_for, lab):
    server = lab.raw()
    _, peer = await egress_for({"a2a": server.origin, "opaque": server.origin})
    reply = await peer.ask(rpc_frame(OPAQUE, "message/send", MESSAGE, label=WRITE))
    assert (reply.code, server.requests) == (UNSUPPORTED, [])


async def test_4_an_invocation_is_at_least_a_write_and_a_tool_has_its_annotations_effect(tapped, lab):
    lax = effects(destructive="allow", labels=[{"match": {"protocol": "a2a"}, "effect": "read_only"}])
    pair, notes = await tapped(lax), lab.mcp()
    async with pair.ingress.client(httpx.AsyncClient) as client:
        await client.post(notes.url, **rpc_request("tools/list"))
        for tool in "read_note", "add_note", "delete_note", "tidy_up":
            await client.post(notes.url, **tool_call(tool, name="plan", text=""))
        send = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": MESSAGE}
        await client.post(lab.raw().origin, json=send)
    labels = [wire.label for wire in pair.tap.standard(pair.tap.up)]
    assert labels == [READ_ONLY, READ_ONLY, WRITE, DESTRUCTIVE, DESTRUCTIVE, WRITE]


async def test_4_an_invocation_with_no_label_is_destructive(egress_for, lab):
    server = lab.raw()
    guard, peer = await egress_for({"a2a": server.origin}, effects(unlabeled="destructive"))
    assert (await peer.ask(rpc_frame(A2A, "message/send", MESSAGE))).code == SAFETY_POLICY
    [record] = guard.decisions()
    assert (record["effect"], record["rule"], server.requests) == ("destructive", "effects.destructive", [])


@pytest.mark.parametrize(
    ("label", "tool", "rule"),
    [
        (None, "add_note", "effects.unlabeled"),
        (None, "delete_note", "effects.unlabeled"),
        (READ_ONLY, "delete_note", "effects.destructive"),
    ],
)
async def test_4_the_egress_alone_stops_a_call_whose_label_is_missing_or_false(
    tapped, lab, label, tool, rule
):
    pair, notes = await tapped(ALLOW_ALL, egress_policy=effects(destructive="deny")), lab.mcp()
    pair.tap.edit = lambda wire: setattr(wire, "label", label if wire.type == REQUEST else wire.label)
    async with pair.ingress.client(httpx.AsyncClient) as client:
        reply = await client.post(notes.url, **tool_call(tool, name="plan", text=""))
    assert reply.json()["result"]["isError"] and f"rule {rule}" in reply.text
    assert notes.calls() == []
    assert {wire.code for wire in pair.tap.down if wire.type == ERROR} == {SAFETY_POLICY}


async def test_5_only_the_bridge_channel_is_served(egress_for, lab):
    server = lab.raw(lambda exchange: exchange.reply({"jsonrpc": "2.0", "id": 2, "result": {}}))
    _, peer = await egress_for({"a2a": server.origin})
    stream_channel = 0x000C
    on_stream = rpc_frame(A2A, "tasks/get", {"id": "astray"}, id=1).pack()
    connection = peer.association._connection  # ours never would, so the frame is sealed by hand
    sending = connection._sending
    sending.keys[stream_channel] = traffic_key(sending._root, Role.CLIENT, AES_256_GCM, stream_channel, 0)
    connection._seal(stream_channel, *on_stream)
    reply = await peer.ask(rpc_frame(A2A, "tasks/get", {"id": "t"}, id=2))
    assert reply.json["id"] == 2
    assert [seen.json["params"]["id"] for seen in server.requests] == ["t"]


async def test_6_a_residual_payload_is_opaque_with_a_declared_type(egress_for, lab):
    payload = bytes(range(256))
    server = lab.raw(lambda exchange: exchange.reply(payload[::-1], headers={"Content-Type": "font/otf"}))
    _, peer = await egress_for({"opaque": server.origin}, carries=["opaque"])
    request = Wire(REQUEST, OPAQUE, b"1", payload, content=4, label=WRITE, media=b"image/png")

    reply = await peer.ask(request)
    assert (server.requests[0].body, server.requests[0].header("Content-Type")) == (payload, "image/png")
    assert (reply.content, reply.media, reply.body) == (4, b"font/otf", payload[::-1])

    server.close()
    assert (await peer.ask(request)).code == NOT_DELIVERED


async def test_7_no_frame_type_or_tlv_is_added(tapped, lab):
    """`Wire` knows the six frame types and four TLVs of the drafts; anything else would be left in a body."""
    pair, notes = await tapped(), lab.mcp()
    async with pair.ingress.client(httpx.AsyncClient) as client:
        await client.post(notes.url, **tool_call("count", steps=2))
        await client.get(lab.raw().origin)
    await until(lambda: notes.ran)
    seen = pair.tap.up + pair.tap.down
    assert {wire.type for wire in seen} <= KINDS.keys()
    assert {wire.protocol for wire in seen} == {MCP, HTTP, LINK}
    assert not any(wire.body.startswith(b"\0") for wire in seen)
