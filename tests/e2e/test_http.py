"""Durable agents, any other HTTP, and what is not HTTP at all, through a pair."""

import gzip
import hashlib
import random
import socket

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.harness import PATIENCE, effects

POLICY = effects(
    non_idempotent_write="deny",
    destructive="deny",
    labels=[{"match": {"server": "http://127.0.0.1:*/api/agents/**"}, "effect": "read_only"}],
    rules=[
        {"id": "joker", "match": {"server": "http://127.0.0.1:*/api/agents/joker/run"}, "decision": "allow"}
    ],
)


@pytest.fixture(scope="module")
def pair(module_lab, stock):
    return module_lab.pair(POLICY, stock=stock)


@pytest.fixture
def client(pair):
    with pair.client() as client:
        yield client


def durable_stand_in():
    """Not Azure Functions: it only answers as that host does, with a 202 and a place to poll."""
    runs = {}

    async def run(request):
        message = (await request.json())["message"]
        answer = {"status": "success", "response": f"ECHO: {message}"}
        if request.headers.get("x-ms-wait-for-response") != "false":
            return JSONResponse(answer)
        runs["run-1"] = iter([({"status": "running"}, 202), (answer, 200)])
        location = str(request.url_for("poll", run="run-1"))
        return JSONResponse({"status": "accepted"}, 202, {"Location": location, "Retry-After": "0"})

    async def poll(request):
        return JSONResponse(*next(runs[request.path_params["run"]]))

    routes = [Route("/api/agents/{agent}/run", run, methods=["POST"]), Route("/runtime/runs/{run}", poll)]
    return Starlette(routes=routes)


def test_a_durable_agent_stand_in(pair, client, lab):
    host = lab.host(durable_stand_in())

    def run(agent, **headers):
        return client.post(f"{host.origin}/api/agents/{agent}/run", json={"message": "hi"}, headers=headers)

    assert run("joker").json()["response"] == "ECHO: hi"
    refusal = run("banker")  # labelled read-only, but an invocation is never less than a write
    assert (refusal.status_code, "non_idempotent_write" in refusal.text) == (403, True)
    accepted = run("joker", **{"x-ms-wait-for-response": "false"})
    polls = [client.get(accepted.headers["Location"]) for _ in range(2)]

    assert [response.status_code for response in (accepted, *polls)] == [202, 202, 200]
    assert polls[-1].json()["response"] == "ECHO: hi"
    assert not host.saw("banker")
    assert [record["effect"] for record in pair.egress.decisions(protocol="durable")] == [
        "non_idempotent_write"
    ] * 2


@pytest.mark.parametrize(
    ("method", "effect", "allowed"),
    [
        ("GET", "read_only", True),
        ("HEAD", "read_only", True),
        ("OPTIONS", "read_only", True),
        ("PUT", "idempotent_write", True),
        ("DELETE", "idempotent_write", True),
        ("POST", "non_idempotent_write", False),
        ("PATCH", "non_idempotent_write", False),
        ("PURGE", "destructive", False),
    ],
)
def test_any_request_is_judged_by_its_method(pair, client, lab, method, effect, allowed):
    server = lab.raw()
    assert client.request(method, f"{server.origin}/thing").status_code == (200 if allowed else 403)
    assert pair.ingress.decisions()[-1]["effect"] == effect
    assert client.get(f"{server.origin}/next").text == "ok"
    assert [seen.method for seen in server.requests] == [method] * allowed + ["GET"]


def test_headers_keep_their_order_case_and_repeats_and_lose_only_hop_by_hop_fields(client, lab):
    fields = [("X-One", "1"), ("set-cookie", "a=1"), ("x-ONE", "2"), ("set-cookie", "b=2"), ("X-Empty", "")]
    hop_by_hop = [("Connection", "X-Hop"), ("X-Hop", "for the next hop only")]
    server = lab.raw(lambda exchange: exchange.reply("ok", headers=fields + hop_by_hop))
    response = client.get(server.origin, headers=fields + hop_by_hop)

    names = {"x-one", "set-cookie", "x-empty", "x-hop"}
    returned = [(name.decode(), value.decode()) for name, value in response.headers.raw]
    for headers in server.requests[0].headers, returned:
        assert [field for field in headers if field[0].lower() in names] == fields


@pytest.mark.parametrize("status", [204, 304, 404, 418, 500, 503])
def test_a_servers_status_passes_and_the_connection_lives_on(client, lab, status):
    server = lab.raw(lambda exchange: exchange.reply(status=status))
    assert [client.get(server.origin).status_code for _ in range(2)] == [status, status]
    assert len(server.requests) == 2


def test_a_head_response_keeps_its_length(client, lab):
    response = client.head(lab.raw(lambda exchange: exchange.reply("12345")).origin)
    assert (response.headers["Content-Length"], response.content) == ("5", b"")


def test_compressed_and_binary_bodies_keep_their_bytes(client, lab):
    packed, coding = gzip.compress(random.Random(1).randbytes(100_000)), {"Content-Encoding": "gzip"}
    server = lab.raw(lambda exchange: exchange.reply(exchange.request.body, headers=coding))
    with client.stream("PUT", server.origin, content=packed, headers=coding) as response:
        assert b"".join(response.iter_raw()) == packed


def test_a_chunked_upload_arrives_whole(client, lab):
    server = lab.raw()
    assert client.put(server.origin, content=iter([b"one ", b"two ", b"three"])).text == "ok"
    assert server.requests[0].body == b"one two three"


def test_a_body_that_ends_with_the_connection_arrives_whole(client, lab):
    def old_fashioned(exchange):
        exchange.socket.sendall(b"HTTP/1.0 200 OK\r\n\r\nall of it")
        exchange.cut()

    assert client.get(lab.raw(old_fashioned).origin).text == "all of it"


def test_a_download_may_pass_the_limit_on_inspected_bodies(client, lab):
    block, blocks = random.Random(2).randbytes(1 << 20), 40

    def download(exchange):
        exchange.start(headers={"Content-Type": "application/octet-stream"})
        for _ in range(blocks):
            exchange.send(block)

    assert hashlib.sha256(client.get(lab.raw(download).origin).content).digest() == (
        hashlib.sha256(block * blocks).digest()
    )


def echo_socket():
    async def echo(socket):
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_text(text)

    return Starlette(routes=[WebSocketRoute("/{name}", echo)])


def test_a_websocket_is_refused_unless_the_policy_allows_its_url(lab):
    host = lab.host(echo_socket())
    pair = lab.pair(effects(waivers={"websockets": [f"ws://{host.address}/chat"]}))
    with pytest.raises(InvalidStatus) as refusal:
        connect(f"ws://{host.address}/other", proxy=pair.proxy_url, open_timeout=PATIENCE)
    assert refusal.value.response.status_code == 403
    with connect(f"ws://{host.address}/chat", proxy=pair.proxy_url, open_timeout=PATIENCE) as chat:
        chat.send("hello")
        assert chat.recv(PATIENCE) == "hello"
    assert [seen.target for seen in host.requests] == ["/chat"]


def test_bytes_that_are_not_http_go_nowhere(pair, lab):
    server = lab.raw()
    host, _, port = pair.ingress.address("ingress").rpartition(":")
    with socket.create_connection((host, int(port)), PATIENCE) as tunnel:
        tunnel.sendall(f"CONNECT {server.address} HTTP/1.1\r\nHost: {server.address}\r\n\r\n".encode())
        assert b" 200 " in tunnel.recv(4096)
        tunnel.sendall(b"\x00\x01 some other protocol\r\n\r\n")
        while tunnel.recv(4096):
            pass
    assert server.connections == 0
