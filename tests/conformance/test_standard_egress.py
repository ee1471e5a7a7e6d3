"""An egress serves a peer that knows nothing of the guard link."""

import pytest

from tests.harness import effects, wait_for
from tests.tunnel.stranger import (
    A2A,
    DATA,
    DESTRUCTIVE,
    END,
    ERROR,
    MALFORMED,
    MCP,
    NOT_RESUMABLE,
    NOTIFY,
    OPAQUE,
    READ_ONLY,
    REQUEST,
    RESPONSE,
    SAFETY_POLICY,
    WRITE,
    Wire,
    http_frame,
    rpc,
    rpc_frame,
    until,
)

JSON = [("content-type", b"application/json")]
MESSAGE = {"message": {"messageId": "m", "role": "user", "parts": []}}


def calling(tool, label, **arguments):
    return rpc_frame(MCP, "tools/call", {"name": tool, "arguments": arguments}, label=label)


async def test_it_holds_the_session_and_adds_its_own_credentials(egress_for, lab):
    notes = lab.mcp("2025-11-25")
    backend = {"url": notes.url, "bearer": {"env": "NOTES_TOKEN"}}
    guard, peer = await egress_for({"mcp": backend}, env={"NOTES_TOKEN": "the-backends-token"})
    await peer.initialize()
    request = calling("read_note", READ_ONLY, name="plan")
    reply = await peer.ask(request)

    assert reply.json["result"]["content"][0]["text"] == "Ship on Friday."
    assert request.body in [seen.body for seen in notes.requests]
    assert {seen.header("Authorization") for seen in notes.requests} == {"Bearer the-backends-token"}
    assert len({seen.header("Mcp-Session-Id") for seen in notes.requests[1:]} - {None}) == 1
    assert "the-backends-token" not in guard.audit_path.read_text() + guard.stderr

    peer.association.close("done")
    await until(lambda: notes.requests[-1].method == "DELETE")


async def test_labels_are_claims(egress_for, lab):
    notes = lab.mcp("2025-11-25")
    _, peer = await egress_for({"mcp": notes.url})
    await peer.initialize()
    for tool, label in (
        ("delete_note", DESTRUCTIVE),
        ("delete_note", READ_ONLY),
        ("delete_note", None),
        ("add_note", None),
        ("read_note", None),  # NPAMP-MAP-MCP §10 clause 6
        ("read_note", DESTRUCTIVE),
    ):
        assert (await peer.ask(calling(tool, label, name="plan", text=""))).code == SAFETY_POLICY, (
            tool,
            label,
        )
    assert notes.calls() == []
    for tool, label in ("add_note", WRITE), ("read_note", READ_ONLY):
        assert (await peer.ask(calling(tool, label, name="plan", text=""))).type == RESPONSE
    assert notes.ran == ["add_note", "read_note"]


@pytest.mark.parametrize("label", [READ_ONLY, WRITE])
async def test_a_denied_call_is_denied_in_any_wrapping(egress_for, lab, label):
    notes = lab.mcp("2025-11-25", stateless_http=True)
    backends = {"http": notes.origin, "opaque": notes.url, "a2a": notes.url, "mcp": notes.url}
    _, peer = await egress_for(backends, carries=["opaque"])
    call = calling("delete_note", label, name="plan")
    wrapped = [
        http_frame("POST", "/mcp", call.body, JSON, label=label),
        http_frame("PUT", "/mcp", call.body, [("content-type", b"text/plain")], label=label),
        http_frame("POST", "/mcp", b"[%b]" % call.body, JSON, label=label),
        Wire(REQUEST, OPAQUE, b"o", call.body, label=label),
        Wire(REQUEST, OPAQUE, b"o", call.body, content=4, media=b"image/png", label=label),
        Wire(REQUEST, A2A, b"a", call.body, "tools/call", label=label),
    ]
    for frame in wrapped:
        assert (await peer.ask(frame)).code == SAFETY_POLICY, frame
    without_id = rpc(method="tools/call", params={"name": "delete_note", "arguments": {"name": "plan"}})
    peer.send(Wire(NOTIFY, MCP, b"", without_id, "tools/call", label=label))
    assert (await peer.ask(Wire(REQUEST, MCP, b"m", call.body, "ping", label=label))).code == MALFORMED
    assert (await peer.ask(rpc_frame(MCP, "ping"))).type == RESPONSE
    assert not notes.saw("delete_note")


async def test_a_foreign_error_is_verbatim(egress_for, lab):
    error = b'{ "jsonrpc":"2.0", "id":1,\n "error":{"code":-32001,"message":"No such task","data":[1.50]}}'
    server = lab.raw(lambda exchange: exchange.reply(error, headers={"Content-Type": "application/json"}))
    _, peer = await egress_for({"a2a": server.origin})
    reply = await peer.ask(rpc_frame(A2A, "tasks/get", {"id": "t"}))
    assert (reply.type, reply.content, reply.body) == (ERROR, 1, error)


async def test_a_servers_request_crosses_in_reverse(egress_for, lab):
    notes = lab.mcp("2025-11-25")
    _, peer = await egress_for({"mcp": notes.url}, effects(unlabeled="deny"))
    await peer.initialize(elicitation={})
    asked = await peer.ask(calling("ask_person", READ_ONLY))
    assert (asked.type, asked.method) == (REQUEST, "elicitation/create")
    reply = await peer.ask(asked.result({"action": "accept", "content": {"name": "you"}}))
    assert reply.json["result"]["content"][0]["text"] == "Hello, you."


async def test_a_stream_can_be_cancelled_but_not_resumed(egress_for, lab):
    left = []

    def endless(exchange):
        exchange.start()
        exchange.event({"jsonrpc": "2.0", "id": 1, "result": {"kind": "status-update", "final": False}})
        left.append(exchange.caller_left())

    _, peer = await egress_for({"a2a": lab.raw(endless).origin})
    request = rpc_frame(A2A, "message/stream", MESSAGE, label=WRITE)
    first = await peer.ask(request)
    assert (first.type, first.control) == (DATA, (0, 0, 1))

    acknowledgement = await peer.ask(request.answer(END, control=(2, 0, 1)))
    assert (acknowledgement.type, acknowledgement.control) == (END, (0, 2, 1))
    assert wait_for(lambda: left) == [True]

    request.control = (1, 0, 1)
    assert (await peer.ask(request)).code == NOT_RESUMABLE


async def test_the_http_class_reaches_only_its_backend(egress_for, lab):
    server, other = lab.raw(), lab.raw()
    _, peer = await egress_for({"http": f"{server.origin}/api"})
    elsewhere = http_frame("GET", "/a", headers=[("host", other.address.encode())], more={4: other.address})
    assert (await peer.ask(elsewhere)).type == RESPONSE
    assert (await peer.ask(http_frame("GET", "/%2e%2e/admin"))).code == SAFETY_POLICY
    assert ([seen.target for seen in server.requests], other.requests) == (["/api/a"], [])
