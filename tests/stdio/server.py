"""A stdio MCP server that starts at once, and copies each line that reaches it to the file that is named."""

import json
import sys

READ, DESTROY = {"readOnlyHint": True}, {"readOnlyHint": False, "destructiveHint": True}
HINTS = {"echo": READ, "fetch": READ, "crash": READ, "wipe": DESTROY}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}


def fetch(url):
    import urllib.error
    import urllib.request

    try:
        return str(urllib.request.urlopen(url).status)
    except urllib.error.HTTPError as refusal:
        return str(refusal.status)


def answer(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "small", "version": "1"}}
        return {"result": {"protocolVersion": params["protocolVersion"], **about}}
    if method == "tools/list":
        return {
            "result": {
                "tools": [{"name": n, "inputSchema": SCHEMA, "annotations": h} for n, h in HINTS.items()]
            }
        }
    if method == "tools/call":
        run = {"fetch": fetch, "crash": lambda _: sys.exit(9)}.get(params["name"], str)
        return {"result": {"content": [{"type": "text", "text": run(params["arguments"].get("text", ""))}]}}
    return {"result": {}} if method == "ping" else {"error": {"code": -32601, "message": "Method not found"}}


with open(sys.argv[1], "a", buffering=1) as journal:
    for line in sys.stdin:
        journal.write(line)
        if "id" in (message := json.loads(line)):
            reply = answer(message["method"], message.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
