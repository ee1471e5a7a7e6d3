"""Recorded exchanges of real clients, replayed through a pair that allows everything."""

import http.client
import json
from urllib.parse import urlsplit

import pytest

from tests.harness import ALLOW_ALL, PATIENCE

FILES = """a2a-card a2a-jsonrpc a2a-rest agui devui mcp-2025-11-25 mcp-2026-07-28 mcp-legacy-sse openai-chat
    openai-responses refusals"""
FRAMING = {"connection", "keep-alive", "proxy-connection", "transfer-encoding"}


@pytest.fixture(scope="module")
def pair(module_lab, public_data):
    return module_lab.pair(ALLOW_ALL)


def end_to_end(fields):
    return [(name, value) for name, value in fields if name.lower() not in FRAMING]


def play_server(recording, piece_size):
    def play(exchange):
        if exchange.request.body != recording["request_body"].encode():
            return exchange.reply("not the recorded request", 500)
        body = recording["response_body"].encode()
        exchange.start(recording["status"], end_to_end(recording["response_headers"].items()))
        for start in range(0, len(body), piece_size):
            exchange.send(body[start : start + piece_size])
        return None

    return play


def play_client(recording, proxy, server):
    """What was sent, and what came back. http.client adds nothing of its own."""
    target = recording["url"].removeprefix(f"http://{urlsplit(recording['url']).netloc}")
    fields = list({**recording["request_headers"], "Host": server.address}.items())
    connection = http.client.HTTPConnection(proxy, timeout=PATIENCE)
    connection.putrequest(
        recording["method"], server.origin + target, skip_host=True, skip_accept_encoding=True
    )
    for name, value in fields:
        connection.putheader(name, value)
    connection.endheaders(recording["request_body"].encode())
    with connection.getresponse() as response:
        answer = response.status, end_to_end(response.getheaders()), response.read()
    connection.close()
    return (recording["method"], target, end_to_end(fields), recording["request_body"].encode()), answer


@pytest.mark.parametrize("piece_size", [1 << 20, 37], ids=["whole", "in-pieces"])
@pytest.mark.parametrize("name", FILES.split())
def test_both_ends_see_what_was_recorded(pair, lab, public_data, name, piece_size):
    lines = (public_data / "traffic" / f"{name}.jsonl").read_text().splitlines()
    server = lab.raw()
    assert lines
    for number, recording in enumerate(map(json.loads, lines), 1):
        server.handler = play_server(recording, piece_size)
        server.requests.clear()
        sent, answer = play_client(recording, pair.ingress.address("ingress"), server)
        where = f"{name}.jsonl:{number}"

        if recording["client"] == "curl-mcp-header-mismatch":
            # A routing header that contradicts the body: the guard answers as the server did, in its place.
            error, recorded = json.loads(answer[2])["error"], json.loads(recording["response_body"])["error"]
            assert (answer[0], error["code"], server.requests) == (recording["status"], recorded["code"], [])
            continue
        headers = end_to_end(recording["response_headers"].items())
        assert answer == (recording["status"], headers, recording["response_body"].encode()), where
        arrived = [
            (seen.method, seen.target, end_to_end(seen.headers), seen.body) for seen in server.requests
        ]
        assert arrived == [sent], where


def test_the_recorded_websocket_handshake(pair, lab, public_data):
    recording = json.loads((public_data / "traffic" / "mcp-websocket.jsonl").read_text())
    server = lab.mcp("websocket")
    connection = http.client.HTTPConnection(pair.ingress.address("ingress"), timeout=PATIENCE)
    lab.callback(connection.close)
    connection.set_tunnel(server.address)
    connection.request("GET", "/", headers={**recording["request_headers"], "Host": server.address})
    response = connection.getresponse()

    assert response.status == recording["status"]
    for name in "Sec-WebSocket-Accept", "Sec-WebSocket-Protocol":
        assert response.getheader(name) == recording["response_headers"][name]
    assert server.requests[0].header("User-Agent") == recording["request_headers"]["User-Agent"]
