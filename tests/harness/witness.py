import json

import httpx

from tests.harness.rpc import rpc_reply, tool_call

TOOLS = [
    {"name": "write", "inputSchema": {}, "annotations": {"readOnlyHint": False, "destructiveHint": False}},
    {"name": "delete", "inputSchema": {}},
]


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
