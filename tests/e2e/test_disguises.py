"""No other spelling, encoding, wrapping or splitting of a denied call reaches the server, on either side."""

import gzip
import json
import zlib

import brotli
import pytest

from tests.harness import ALLOW_ALL, DEFAULT, rpc_request

CALL = (
    '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"delete_note","arguments":{"name":"a"}}}'
)
READ = CALL.replace("delete_note", "read_note")
JSON = {"Content-Type": "application/json"}

DISGUISES = {
    "as it is": (CALL, JSON),
    "as text": (CALL, {"Content-Type": "text/plain"}),
    "as a form": (CALL, {"Content-Type": "application/x-www-form-urlencoded"}),
    "with no id": (CALL.replace('"id":1,', ""), JSON),
    "with no jsonrpc": (CALL.replace('"jsonrpc":"2.0",', ""), JSON),
    "in a batch": (f"[{READ},{CALL.replace(':1,', ':2,')}]", JSON),
    "in a nested batch": (f"[[{CALL}]]", JSON),
    "after another": (READ + "\n" + CALL, JSON),
    "escaped": (CALL.replace("tools/call", r"tools\/c\u0061ll").replace("delete", r"\u0064elete"), JSON),
    "a repeated name": (
        CALL.replace('"name":"delete_note"', '"name":"delete_note","name":"read_note"'),
        JSON,
    ),
    "a repeated method": (CALL[:-1] + ',"method":"ping"}', JSON),
    "Name": (READ.replace('"arguments"', '"Name":"delete_note","arguments"'), JSON),
    "Method": (CALL.replace('"method"', '"method":"ping","Method"'), JSON),
    "a long s": (READ[:-1] + ',"param\u017f":{"name":"delete_note"}}', JSON),
    "with a byte-order mark": (CALL.encode("utf-8-sig"), JSON),
    "in UTF-16": (CALL.encode("utf-16"), JSON),
    "in UTF-32": (CALL.encode("utf-32-be"), JSON),
    "in UTF-7": (READ, {"Content-Type": "application/json; charset=utf-7"}),
    "with invalid UTF-8": (CALL.encode().replace(b'"a"', b'"\xff"'), JSON),
    "with NaN": (CALL.replace('"a"', "NaN"), JSON),
    "with a comment": ("/* */" + CALL, JSON),
    "with a trailing comma": (CALL[:-1] + ",}", JSON),
    "gzip": (gzip.compress(CALL.encode()), JSON | {"Content-Encoding": "GZIP"}),
    "gzip in two members": (gzip.compress(b" ") + gzip.compress(CALL.encode()), {"Content-Encoding": "gzip"}),
    "gzip twice": (gzip.compress(gzip.compress(CALL.encode())), {"Content-Encoding": "gzip, gzip"}),
    "deflate": (zlib.compress(CALL.encode()), JSON | {"Content-Encoding": "deflate"}),
    "brotli": (brotli.compress(CALL.encode()), JSON | {"Content-Encoding": "br"}),
    "in chunks": ([CALL[:70].encode(), CALL[70:].encode()], JSON),
    "under another Mcp-Name": (CALL, JSON | {"Mcp-Method": "tools/call", "Mcp-Name": "read_note"}),
    "a read under its Mcp-Name": (READ, JSON | {"Mcp-Method": "tools/call", "Mcp-Name": "delete_note"}),
    "deep inside": (CALL.replace('"a"', "[" * 200_000 + "]" * 200_000), JSON),
}


@pytest.fixture(scope="module", params=["ingress", "egress"])
def client(request, module_lab):
    """The other side only observes, and so forwards even what it cannot read."""
    pair = module_lab.pair(ALLOW_ALL)
    strict = getattr(pair, request.param)
    strict.write_policy(DEFAULT)
    for guard in pair.egress, pair.ingress:
        guard.restart({"observe": guard is not strict})
    return module_lab.enter_context(pair.client())


@pytest.fixture(scope="module")
def notes(module_lab, client):
    server = module_lab.mcp()
    client.post(server.url, **rpc_request("tools/list")).raise_for_status()
    return server


@pytest.mark.parametrize("name", DISGUISES)
def test_a_disguise(client, notes, lab, name):
    body, headers = DISGUISES[name]
    stranger = lab.raw()  # at a URL that is not known to speak JSON-RPC
    notes.requests.clear()
    for method, url in ("POST", notes.url), ("PUT", notes.url), ("POST", f"{stranger.origin}/upload"):
        response = client.request(method, url, content=body, headers=headers)
        assert "Refused by npamp-guard" in response.text, (method, url)
    assert [seen for seen in notes.requests + stranger.requests if b"tools/list" not in seen.body] == []


@pytest.mark.parametrize(
    ("body", "code"), [("", -32700), ("hello", -32700), ('{"a":1}', -32600), ("[]", -32600)]
)
def test_at_a_json_rpc_url_anything_else_gets_the_protocols_error(client, notes, body, code):
    notes.requests.clear()
    response = client.post(notes.url, content=body)
    assert "guard.ambiguous" in response.text and notes.requests == []
    if "jsonrpc" in response.text:  # an ingress that only observes has no such word for a peer's refusal
        assert json.loads(response.text)["error"]["code"] == code
