"""The catalogue is right however a tool list arrives."""

import gzip
import json

import brotli
import pytest

from tests.harness import DEFAULT, effects, rpc_reply, rpc_request, tool_call

LOOK = {"name": "look", "description": "é ✓", "inputSchema": {}, "annotations": {"readOnlyHint": True}}
NOTICE = 'data: {"jsonrpc":"2.0","method":"notifications/message","params":{}}\n\n'
EVENTS, JSON = {"Content-Type": "text/event-stream"}, {"Content-Type": "application/json"}


def on_many_lines(text, ending):
    lines = json.dumps(json.loads(text), indent=1, ensure_ascii=False).split("\n")
    return "".join(f"data:{line}{ending}" for line in lines) + ending


FRAMINGS = {
    "JSON": (JSON, str.encode),
    "gzip": (JSON | {"Content-Encoding": "gzip"}, lambda text: gzip.compress(text.encode())),
    "events": (
        EVENTS,
        lambda text: f": hi\n\n{NOTICE}id: 1\ndata:\n\nevent: message\ndata: {text}\n\n".encode(),
    ),
    "events with CRLF and a BOM": (EVENTS, lambda text: on_many_lines(text, "\r\n").encode("utf-8-sig")),
    "events with CR": (EVENTS, lambda text: on_many_lines(text, "\r").encode()),
    "events in brotli": (
        EVENTS | {"Content-Encoding": "br"},
        lambda text: brotli.compress(f"data: {text}\n\n".encode()),
    ),
}


@pytest.fixture(scope="module")
def client(module_lab):
    return module_lab.enter_context(module_lab.pair(DEFAULT).client())


def listing_server(lab, headers=JSON, encode=str.encode):
    """`look` is on the second page. The body goes a byte at a time."""

    def answer(exchange):
        request = exchange.request.json
        result = {"content": []}
        if request["method"] == "tools/list":
            result = (
                {"tools": [LOOK]} if request["params"].get("cursor") else {"tools": [], "nextCursor": "2"}
            )
        server.body = encode(
            json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}, ensure_ascii=False)
        )
        exchange.start(headers=headers)
        for byte in server.body:
            exchange.send(bytes([byte]))

    server = lab.raw(answer)
    return server


def methods_at(server):
    return [seen.json["method"] for seen in server.requests]


@pytest.mark.parametrize("framing", FRAMINGS)
def test_the_apps_own_list_is_read_and_passed_on_untouched(client, lab, framing):
    server = listing_server(lab, *FRAMINGS[framing])
    for params in {}, {"cursor": "2"}:
        with client.stream("POST", server.origin, **rpc_request("tools/list", params)) as response:
            assert b"".join(response.iter_raw()) == server.body
    client.post(server.origin, **tool_call("look"))
    assert methods_at(server) == ["tools/list", "tools/list", "tools/call"]


@pytest.mark.parametrize("framing", FRAMINGS)
def test_the_guard_lists_once_with_the_callers_credentials(client, lab, framing):
    server = listing_server(lab, *FRAMINGS[framing])
    for tool in "look", "unknown", "unknown":
        request = tool_call(tool)
        client.post(
            server.origin, json=request["json"], headers=request["headers"] | {"Authorization": "Bearer b"}
        )
    assert methods_at(server) == ["tools/list", "tools/list", "tools/call"]
    assert {seen.header("Authorization") for seen in server.requests} == {"Bearer b"}


def test_a_refusal_says_so_when_the_list_could_not_be_had(client, lab):
    server = lab.raw()
    server.close()
    [told] = rpc_reply(client.post(server.origin, **tool_call("look")))["result"]["content"]
    assert "asked the server for its tools, but cannot reach" in told["text"]


def test_denied_tools_can_be_hidden(lab):
    server, pair = lab.mcp(), lab.pair(effects(hide_denied_tools=True))
    with pair.client() as client:
        names = {
            tool["name"]
            for tool in rpc_reply(client.post(server.url, **rpc_request("tools/list")))["result"]["tools"]
        }
    assert {"read_note", "add_note"} <= names and names.isdisjoint({"delete_note", "tidy_up"})
    assert pair.egress.records(kind="rewrite", hidden_tools=2)


def test_redaction_reaches_the_server_and_is_recorded(lab):
    server, pair = lab.mcp(), lab.pair(DEFAULT + "## Data Boundaries\n\nredact: [pci]\n")
    with pair.client() as client:
        reply = rpc_reply(client.post(server.url, **tool_call("echo", text="Card 4111111111111111.")))
    assert reply["result"]["content"][0]["text"] == "Card [REDACTED]." and not server.saw("4111")
    assert pair.ingress.decisions(tool="echo")[0]["rewrites"] == [
        "redacted payment_card in params.arguments.text"
    ]
