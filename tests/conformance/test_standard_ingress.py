"""An ingress serves unmodified clients through a peer that knows nothing of the guard link."""

import asyncio

import httpx
import pytest

from tests.harness import DEFAULT, call, sse_data
from tests.tunnel.stranger import A2A, DATA, END, LINK, RESPONSE, SAFETY_POLICY, WRITE, rpc

SEND = {"message": {"messageId": "m", "role": "user", "parts": []}}


@pytest.mark.parametrize("revision", ["2025-11-25", "2026-07-28"])
def test_a_maf_agent_runs_with_both_guards_set_to_standard(lab, revision):
    notes, model = lab.mcp(revision), lab.model()
    backends = {"mcp": notes.url, "http": model.origin}
    pair = lab.pair(
        DEFAULT, peer={"kind": "standard"}, egress={"backends": backends}, link={"log_frames": True}
    )
    app = lab.maf(pair)

    run = app.agent(call("read_note", name="plan"), model.url, mcp=notes.url, stream=True)
    progress, refused = app.call_tools(notes.url, ("count", {"steps": 3}), ("delete_note", {"name": "plan"}))

    assert ("Ship on Friday." in run.text, progress) == (True, "Counted to 3.")
    assert "Refused by npamp-guard" in refused and notes.ran == ["read_note", "count"]
    assert "protocol_id=0x01" in pair.egress.stderr and f"protocol_id={LINK:#04x}" not in pair.egress.stderr


async def test_an_a2a_stream_arrives_as_events(strangers, lab):
    results = [{"kind": "status-update", "final": final} for final in (False, True)]

    def answer(peer, wire):
        first, last = (rpc(id=wire.json["id"], result=result) for result in results)
        peer.send(wire.answer(DATA, first, control=(0, 0, 1)), wire.answer(END, last, control=(0, 0, 2)))

    guard = lab.guard(ingress={"peers": [await strangers.listen(answer)]})
    request = {"jsonrpc": "2.0", "id": 7, "method": "message/stream", "params": SEND}
    async with guard.client(httpx.AsyncClient) as client:
        response = await client.post(
            "http://agent.test/", json=request, headers={"Accept": "text/event-stream"}
        )
    assert [event["result"] for event in sse_data(response.text)] == results
    assert [(wire.protocol, wire.label) for wire in strangers.seen] == [(A2A, WRITE)]


async def test_replies_are_matched_by_correlation_id_in_any_order(strangers, lab):
    waiting = []

    def answer_backwards(peer, wire):
        waiting.append(wire)
        if len(waiting) == 5:
            peer.send(
                *(each.http(RESPONSE, {1: 2, 6: 200, 9: each.cbor[3].encode()}) for each in waiting[::-1])
            )

    guard = lab.guard(ingress={"peers": [await strangers.listen(answer_backwards)]})
    async with guard.client(httpx.AsyncClient) as client:
        responses = await asyncio.gather(*(client.get(f"http://site.test/{n}") for n in range(5)))
    assert [response.text for response in responses] == [f"/{n}" for n in range(5)]


async def test_a_peers_refusal_is_worded_for_the_app(strangers, lab):
    entry = await strangers.listen(lambda peer, wire: peer.send(wire.failure(SAFETY_POLICY, b"not today")))
    guard = lab.guard(ingress={"peers": [entry]})
    async with guard.client(httpx.AsyncClient) as client:
        response = await client.post("http://site.test/", content="x")
    assert response.status_code == 403 and "not today" in response.text
    assert guard.outcome(guard.decisions()[0])["outcome"] == "refused_by_peer"
