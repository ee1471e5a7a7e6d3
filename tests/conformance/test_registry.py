"""NPAMP-REG §11, clause by clause."""

import httpx
import pytest

from tests.harness import ALLOW_ALL, tool_call
from tests.tunnel.stranger import (
    A2A,
    AGUI,
    DATA,
    HTTP,
    LINK,
    MALFORMED,
    MCP,
    NOTIFY,
    OPAQUE,
    READ_ONLY,
    REQUEST,
    RESPONSE,
    UNSUPPORTED,
    WRITE,
    Wire,
    http_frame,
    rpc,
    rpc_frame,
)

UNASSIGNED, EXPERIMENTAL, PRIVATE = 0x0E, 0x42, 0xC0
RUN = b'{"threadId":"t","runId":"r","messages":[]}'


def answer_rpc(exchange):
    exchange.reply({"jsonrpc": "2.0", "id": exchange.request.json["id"], "result": {"task": {"id": "t"}}})


async def test_1_protocol_id_is_one_octet_unless_a_peer_is_set_otherwise(egress_for, lab):
    server = lab.raw()
    for options, value in (({}, b"\x03\x01"), ({"protocol_id_octets": 2}, b"\x00\x03")):
        _, peer = await egress_for({"http": server.origin}, **options)
        frame = http_frame("GET", "/")
        assert frame.pack(peer.width)[1][4:6] == value
        assert (await peer.ask(frame)).cbor[9] == b"ok"


async def test_2_each_assigned_id_is_read_in_its_own_class(egress_for, lab):
    notes, agent, site = lab.mcp("2025-11-25"), lab.raw(answer_rpc), lab.raw()
    _, peer = await egress_for({"mcp": notes.url, "a2a": agent.origin, "http": site.origin})

    assert "serverInfo" in (await peer.initialize()).json["result"]
    task = await peer.ask(rpc_frame(A2A, "tasks/get", {"id": "t"}))
    page = await peer.ask(http_frame("GET", "/page?a=b"))

    assert (task.type, task.protocol, task.json["result"]) == (RESPONSE, A2A, {"task": {"id": "t"}})
    assert (page.type, page.protocol, page.cbor[9]) == (RESPONSE, HTTP, b"ok")
    assert [seen.target for seen in site.requests] == ["/page?a=b"]


async def test_3_the_null_id_is_malformed_not_unsupported(egress_for, lab):
    server = lab.raw()
    _, peer = await egress_for({"http": server.origin, "mcp": server.origin})
    reply = await peer.ask(rpc_frame(0, "ping", correlation=b"null"))
    assert (reply.code, reply.correlation, server.requests) == (MALFORMED, b"null", [])


@pytest.mark.parametrize("agreed", [False, True])
async def test_4_an_experimental_id_needs_agreement(egress_for, lab, agreed):
    def finish(exchange):
        exchange.start()
        exchange.event({"type": "RUN_FINISHED", "threadId": "t", "runId": "r"})

    server = lab.raw(finish)
    _, peer = await egress_for({"agui": server.origin}, carries=["agui"] * agreed)
    reply = await peer.ask(Wire(REQUEST, AGUI, b"1", RUN, "run", label=WRITE))
    if agreed:
        assert (reply.type, reply.json["type"], server.requests[0].body) == (DATA, "RUN_FINISHED", RUN)
    else:
        assert (reply.code, server.requests) == (UNSUPPORTED, [])


async def test_5_the_private_id_of_the_guard_link_never_goes_to_a_standard_peer(strangers, lab):
    def answer(peer, wire):
        peer.send(
            wire.result({"content": []}) if wire.protocol == MCP else wire.http(RESPONSE, {1: 2, 6: 204})
        )

    guard = lab.guard(ALLOW_ALL, ingress={"peers": [await strangers.listen(answer)]})
    async with guard.client(httpx.AsyncClient) as client:
        called = await client.post("http://notes.test/mcp", **tool_call("read_note"))
        fetched = await client.get("http://site.test/", headers={"Authorization": "Bearer b"})
    assert (called.json()["result"], fetched.status_code) == ({"content": []}, 204)
    assert [wire.protocol for wire in strangers.seen] == [MCP, HTTP]


async def test_6_an_uncarried_request_is_unsupported_and_its_notification_is_dropped(egress_for, lab):
    server = lab.raw()
    _, peer = await egress_for({"http": server.origin})
    uncarried = (UNASSIGNED, EXPERIMENTAL, OPAQUE, PRIVATE, LINK, MCP)  # MCP has no backend here
    for protocol in uncarried:
        peer.send(Wire(NOTIFY, protocol, b"", rpc(method="ping"), "ping"))
        reply = await peer.ask(rpc_frame(protocol, "ping", label=READ_ONLY, correlation=bytes([protocol])))
        assert (reply.code, reply.protocol, reply.correlation) == (UNSUPPORTED, protocol, bytes([protocol]))
    assert (len(peer.seen), server.requests) == (len(uncarried), [])


async def test_7_only_protocol_id_selects_the_protocol(egress_for, lab):
    notes, agent = lab.raw(answer_rpc), lab.raw(answer_rpc)
    _, peer = await egress_for({"mcp": notes.origin, "a2a": agent.origin})
    assert (await peer.ask(rpc_frame(UNASSIGNED, "tools/list"))).code == UNSUPPORTED
    assert (await peer.ask(rpc_frame(A2A, "tools/list"))).protocol == A2A
    assert (notes.requests, [seen.json["method"] for seen in agent.requests]) == ([], ["tools/list"])
