"""Every test here runs under `serve` and under stock mitmdump, with a server that records what reached it."""

import json
import socket
import sys
from pathlib import Path

import httpx
import pytest

from tests.harness import DEFAULT, PATIENCE, rpc_reply, tool_call
from tests.harness.guards import ANY_PORT, LOOPBACK, Pair, merged

SABOTAGE = Path(__file__).with_name("sabotage.py")
TOOLS = [
    {"name": "write", "inputSchema": {}, "annotations": {"readOnlyHint": False, "destructiveHint": False}},
    {"name": "delete", "inputSchema": {}},
]


class Launcher:
    def __init__(self, lab, name):
        self.lab, self.is_stock = lab, name == "mitmdump"

    def new(self, side, policy=DEFAULT):
        guard = self.lab.new_guard(policy, side)
        return guard.in_stock("mitmdump", side) if self.is_stock else guard

    def guard(self, *stock_options, policy=DEFAULT, sabotage=None, **settings):
        guard = self.new("ingress", policy)
        if self.is_stock:
            guard.command += [*stock_options, *(["-s", SABOTAGE] if sabotage else [])]
        elif sabotage:
            guard.command[:3] = [sys.executable, SABOTAGE]
        config = merged({"ingress": {"listen": ANY_PORT}}, settings)
        return guard.start(config, env={"SABOTAGE": str(sabotage)})

    def pair(self, **settings):
        near, far = self.new("ingress"), self.new("egress")
        peers = [{"name": "ingress", "key": near.key}]
        far.start({**settings, "egress": {"listen": ANY_PORT, "peers": peers, "upstreams": LOOPBACK}})
        link = self.lab.relay(far.address("egress"))
        peers = [{"url": f"npamp://{link.address}", "key": far.key}]
        near.start({**settings, "ingress": {"listen": ANY_PORT, "peers": peers}})
        return Pair(near, far, link)


@pytest.fixture(scope="module", params=["serve", "mitmdump"])
def module_launcher(request, module_lab):
    return Launcher(module_lab, request.param)


@pytest.fixture(params=["serve", "mitmdump"])
def launcher(request, lab):
    return Launcher(lab, request.param)


class Witness:
    """An MCP server with a `write` that policy allows and a `delete` that it denies."""

    def __init__(self, lab):
        self.on_call = self.succeed  # may be replaced
        self.raw = lab.raw(self._answer)
        self.url, self.address = f"{self.raw.origin}/mcp", self.raw.address

    def _answer(self, exchange):
        if b"tools/list" not in exchange.request.body:
            return self.on_call(exchange)
        listing = {"jsonrpc": "2.0", "id": exchange.request.json["id"], "result": {"tools": TOOLS}}
        return exchange.reply(listing)

    @staticmethod
    def succeed(exchange):
        exchange.reply({"jsonrpc": "2.0", "id": 1, "result": {"content": []}})

    @property
    def arrived(self):
        """Every request but the guard's own listings."""
        return [seen for seen in self.raw.requests if b"tools/list" not in seen.body]

    def call(self, through, tool="write", **arguments):
        """None if it succeeded; otherwise what the app was told."""
        try:
            with through.client() as client:
                response = client.post(self.url, **tool_call(tool, **arguments))
        except (httpx.RemoteProtocolError, httpx.NetworkError) as error:
            return f"broken off: {error}"
        if response.is_success and not rpc_reply(response).get("result", {"isError": True}).get("isError"):
            return None
        return response.text

    def by_hand(self, tool="delete", target=None, **headers):
        """A tool call as the bytes of an HTTP/1.1 request."""
        body = json.dumps(tool_call(tool)["json"])
        fields = {"Host": self.address, "Content-Length": len(body), "Connection": "close", **headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        return f"POST {target or self.url} HTTP/1.1\r\n{lines}\r\n{body}".encode()


@pytest.fixture
def witness(lab):
    return Witness(lab)


@pytest.fixture
def connect(lab):
    """A socket to a guard's listener; with `tunnel_to`, inside a CONNECT."""

    def open_socket(guard, listener="ingress", tunnel_to=None):
        host, _, port = guard.address(listener).rpartition(":")
        sock = lab.enter_context(socket.create_connection((host, int(port)), PATIENCE))
        if tunnel_to:
            sock.sendall(f"CONNECT {tunnel_to} HTTP/1.1\r\nHost: {tunnel_to}\r\n\r\n".encode())
            assert b" 200 " in sock.recv(4096)
        return sock

    return open_socket
