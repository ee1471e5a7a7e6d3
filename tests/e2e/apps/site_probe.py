"""A MAF app with no model, which inspects a site's tools and makes three recoverable mistakes."""

import contextlib

import httpx
import mcp
from agent_framework import MCPStreamableHTTPTool


@contextlib.asynccontextmanager
async def _session(url):
    """The older MAF shows the session that it made; the current one takes a client."""
    if hasattr(mcp, "Client"):
        async with (
            mcp.Client(url) as client,
            MCPStreamableHTTPTool("site", mcp_client=client, load_prompts=False),
        ):
            yield client
    else:
        async with MCPStreamableHTTPTool("site", url=url, load_prompts=False) as tool:
            yield tool.session


async def probe(url, session_id):
    steps = {}
    async with _session(url) as session:

        async def call(name, **arguments):
            try:
                result = _wire_form(await session.call_tool(name, arguments))
            except Exception as error:
                return {"code": error.error.code, "message": error.error.message}
            return {"isError": result["isError"], "text": result["content"][0]["text"]}

        listed = _wire_form(await session.list_tools())["tools"]
        steps["tools"] = {entry["name"]: entry["annotations"] for entry in listed}
        steps["reads"] = [await call("list_posts", per_page=3), await call("woo_search_products", per_page=3)]
        steps["unknown"] = [await call("no_such_tool"), await call("get_site_info")]
        steps["invalid"] = [await call("list_posts", per_page="many"), await call("get_site_info")]
        steps["too large"] = [await _oversized_call(url, session_id), await call("get_site_info")]
    return steps


async def _oversized_call(url, session_id):
    """By hand, because the older client does not survive any HTTP error, guard or no guard."""
    params = {"name": "list_posts", "arguments": {"search": "word " * 14_000}}
    async with httpx.AsyncClient(timeout=60) as http:
        response = await http.post(
            url,
            json={"jsonrpc": "2.0", "id": "large", "method": "tools/call", "params": params},
            headers={"Mcp-Session-Id": session_id, "Accept": "application/json, text/event-stream"},
        )
    return {"status": response.status_code, "body": response.text}


def _wire_form(model):
    return model.model_dump(by_alias=True, exclude_none=True, mode="json")
