"""Unmodified MAF apps, current and old, using MCP over HTTP, WebSocket and stdio."""

import json
import sys

import pytest
from websockets.sync.client import connect

from tests.harness import DEFAULT, PATIENCE, call, effects, then, together
from tests.harness.guards import COMMAND
from tests.harness.maf import ROOT

REFUSED = "Refused by npamp-guard"
READ = ("read_note", {"name": "plan"})
CALLS = (READ, ("delete_note", {"name": "plan"}), ("tidy_up", {}), READ)


@pytest.fixture(scope="module")
def pair(module_lab):
    """Its ingress lets `tidy_up` by, so that one refusal comes from each side."""
    lax = effects(
        destructive="deny", rules=[{"id": "tidy", "match": {"tool": "tidy_up"}, "decision": "allow"}]
    )
    return module_lab.pair(lax, egress_policy=DEFAULT)


@pytest.fixture(scope="module")
def app(module_lab, pair, maf_version):
    return module_lab.maf(pair, maf_version)


def assert_survived(results):
    before, destructive, unannotated, after = results
    assert before == after == "Ship on Friday."
    assert REFUSED in destructive and REFUSED in unannotated


@pytest.mark.parametrize(
    ("revision", "options"),
    [("2026-07-28", {}), ("2025-11-25", {}), ("2025-11-25", {"json_response": True})],
    ids=["2026", "2025", "2025-json"],
)
def test_streamable_http(app, lab, revision, options):
    server = lab.mcp(revision, **options)
    assert_survived(app.call_tools(server.url, *CALLS))
    assert [message["params"]["name"] for message in server.calls()] == ["read_note", "read_note"]


@pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])
def test_an_agent_carries_on_and_its_model_is_told_why(app, lab, revision):
    server, model = lab.mcp(revision), lab.model()
    steps = [call(tool, **arguments) for tool, arguments in CALLS]
    run = app.agent(then(together(*steps[:2]), *steps[2:]), model.url, mcp=server.url, stream=True)
    assert_survived(model.turns[-1].results)
    assert run.text.endswith("| Ship on Friday.")
    assert server.ran == ["read_note", "read_note"]


def test_websocket_with_the_old_maf(pair, lab):
    server = lab.mcp("websocket")
    assert_survived(lab.maf(pair, "old").call_tools(server.url, *CALLS))
    assert server.ran == ["read_note", "read_note"]
    judged = [record for record in pair.egress.decisions(tool="read_note") if server.address in record["url"]]
    assert [record["effect"] for record in judged] == ["read_only", "read_only"]


def test_websocket_messages_are_judged_one_by_one(pair, lab):
    server = lab.mcp("websocket")
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    with connect(server.url, subprotocols=["mcp"], proxy=pair.proxy_url, open_timeout=PATIENCE) as socket:

        def ask(number, method, params):
            socket.send(json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}))
            reply = json.loads(socket.recv(PATIENCE))
            assert reply["id"] == number
            return reply["result"]

        assert socket.subprotocol == "mcp"
        ask(1, "initialize", hello)
        socket.send(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}))
        results = [ask(2, "tools/call", {"name": tool, "arguments": arguments}) for tool, arguments in CALLS]
    assert_survived([result["content"][0]["text"] for result in results])
    assert server.ran == ["read_note", "read_note"]


def test_stdio(app, lab):
    policy, journal = lab.folder / "WARD.md", lab.folder / "ran.txt"
    policy.write_text(DEFAULT)
    server = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", "tests.harness.mcp_host", str(journal)]
    wrapped = [*COMMAND, "stdio", "--policy", str(policy), "--", *server]
    assert_survived(app.call_tools(wrapped, *CALLS))
    assert journal.read_text().split() == ["read_note", "read_note"]
