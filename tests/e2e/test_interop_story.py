"""MAF and a site that publishes read-only tools: the site's own errors pass, and the session outlives them.

The site is a stand-in for the WordPress plugin Open for Agents, answering as its makers describe.
"""

from pathlib import Path

from tests.harness import effects

PROBE = Path(__file__).parent / "apps" / "site_probe.py"
TOOLS = ("get_site_info", "list_posts", "woo_search_products")
HINTS = {"readOnlyHint": True, "openWorldHint": False}
SESSION = "site-session"
BODY_LIMIT = 65_536

# A tool that the site does not list counts as destructive, unless the operator vouches for the whole site.
POLICY = effects(
    idempotent_write="allow",
    non_idempotent_write="deny",
    labels=[{"match": {"tool": "*", "server": "http://127.0.0.1:*/site/mcp"}, "effect": "read_only"}],
)


def site(exchange):
    request = exchange.request
    if request.method != "POST":
        return exchange.reply(status=405)
    if len(request.body) > BODY_LIMIT:
        error = {"code": -32003, "message": "Request too large"}
        return exchange.reply({"jsonrpc": "2.0", "id": None, "error": error}, 413)
    if "id" not in request.json:
        return exchange.reply(status=202)
    reply = {"jsonrpc": "2.0", "id": request.json["id"], **answer(request.json)}
    return exchange.reply(reply, headers={"Mcp-Session-Id": SESSION})


def answer(message):
    match message["method"], message.get("params"):
        case "initialize", _:
            about = {"serverInfo": {"name": "site", "version": "1"}, "capabilities": {"tools": {}}}
            return {"result": {"protocolVersion": "2025-11-25", **about}}
        case "tools/list", _:
            tools = [
                {"name": name, "inputSchema": {"type": "object"}, "annotations": HINTS} for name in TOOLS
            ]
            return {"result": {"tools": tools}}
        case "tools/call", {"arguments": {"per_page": str()}}:
            return {"result": {"isError": True, "content": [{"type": "text", "text": "Bad per_page"}]}}
        case "tools/call", {"name": name} if name in TOOLS:
            return {"result": {"isError": False, "content": [{"type": "text", "text": f"From {name}"}]}}
        case "tools/call", _:
            return {"error": {"code": -32602, "message": "Unknown tool"}}
        case "ping", _:
            return {"result": {}}
    return {"error": {"code": -32601, "message": "Method not found"}}


def test_the_story(lab, maf_version):
    server, pair = lab.raw(site), lab.pair(POLICY)
    steps = lab.maf(pair, maf_version).call(
        PROBE, "probe", url=f"{server.origin}/site/mcp", session_id=SESSION
    )

    alive = {"isError": False, "text": "From get_site_info"}
    too_large = '{"jsonrpc": "2.0", "id": null, "error": {"code": -32003, "message": "Request too large"}}'
    assert steps == {
        "tools": dict.fromkeys(TOOLS, HINTS),
        "reads": [{"isError": False, "text": f"From {name}"} for name in TOOLS[1:]],
        "unknown": [{"code": -32602, "message": "Unknown tool"}, alive],
        "invalid": [{"isError": True, "text": "Bad per_page"}, alive],
        "too large": [{"status": 413, "body": too_large}, alive],
    }
    assert sum(b'"initialize"' in seen.body for seen in server.requests) == 1
    assert [record["decision"] for record in pair.egress.decisions(method="tools/call")] == ["allow"] * 8
