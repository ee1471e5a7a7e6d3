"""MCP by hand, for tests that care about the bytes. Spread a request into `client.post(url, **request)`."""

import json
import re

ACCEPT = {"Accept": "application/json, text/event-stream"}
REVISION = "2026-07-28"


def rpc_request(method, params=None, request_id=1):
    """A request of the revision that needs no session."""
    meta = {
        "io.modelcontextprotocol/protocolVersion": REVISION,
        "io.modelcontextprotocol/clientInfo": {"name": "test", "version": "1"},
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    params = {**(params or {}), "_meta": meta}
    headers = {**ACCEPT, "Mcp-Protocol-Version": REVISION, "Mcp-Method": method}
    if "name" in params:
        headers["Mcp-Name"] = params["name"]
    return {
        "headers": headers,
        "json": {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params},
    }


def tool_call(tool, /, **arguments):
    return rpc_request("tools/call", {"name": tool, "arguments": arguments})


def sse_data(text):
    """The JSON of each event that has some."""
    return [json.loads(data) for data in re.findall(r"^data: ?([{\[].*?)\r?$", text, re.MULTILINE)]


def rpc_reply(response):
    """The answer in an HTTP response, whether it came as JSON or as the last event of a stream."""
    if response.headers.get("content-type", "").startswith("text/event-stream"):
        return sse_data(response.text)[-1]
    return response.json()
