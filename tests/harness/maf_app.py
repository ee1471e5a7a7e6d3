"""The app that maf.py drives: a line of JSON for each job, and one for its result.

It runs under either MAF version, so it imports nothing of this project. By hand, or under `npamp-guard run`:

    python maf_app.py '{"prompt": "hello", "model_url": "http://127.0.0.1:4242/v1"}'
"""

import asyncio
import contextlib
import functools
import json
import runpy
import sys
import traceback

import agent_framework as maf
from agent_framework.openai import OpenAIChatClient, OpenAIChatCompletionClient

CLIENTS = {"chat": OpenAIChatCompletionClient, "responses": OpenAIChatClient}


def local_tools(ran):
    """Tools that only say that they ran."""

    def ShellExec(command: str) -> str:
        """Run a command."""
        ran.append(["ShellExec", command])
        return f"ran {command}"

    def FileWrite(path: str) -> str:
        """Write a file."""
        ran.append(["FileWrite", path])
        return f"wrote {path}"

    def FileRead(path: str) -> str:
        """Read a file."""
        ran.append(["FileRead", path])
        return f"read {path}"

    return [ShellExec, FileWrite, FileRead]


def mcp_tool(where):
    if isinstance(where, list):
        return maf.MCPStdioTool("notes", command=where[0], args=where[1:])
    kind = maf.MCPWebsocketTool if where.startswith("ws") else maf.MCPStreamableHTTPTool
    return kind("notes", url=where)


async def agent(prompt, model_url, api="chat", stream=False, mcp=None):
    ran = []
    async with contextlib.AsyncExitStack() as stack:
        tools = local_tools(ran)
        if mcp:
            tools.append(await stack.enter_async_context(mcp_tool(mcp)))
        client = CLIENTS[api](model="scripted", api_key="no-key", base_url=model_url)
        stack.push_async_callback(client.client.close)
        helper = maf.Agent(client, name="helper", tools=tools)
        if stream:
            run = helper.run(prompt, stream=True)
            updates = [update.text async for update in run if update.text]
            return {"text": (await run.get_final_response()).text, "updates": updates, "ran": ran}
        return {"text": (await helper.run(prompt)).text, "updates": [], "ran": ran}


async def call_tools(mcp, calls):
    """With no model: what each [tool, arguments] gives, or `raised: ` and why, all in one session."""
    results = []
    async with mcp_tool(mcp) as tool:
        for name, arguments in calls:
            try:
                result = await tool.call_tool(name, **arguments)
                results.append(result if isinstance(result, str) else "".join(part.text for part in result))
            except Exception as error:
                results.append(f"raised: {error}")
    return results


def serve_jobs():
    answers, load = sys.stdout, functools.cache(runpy.run_path)
    sys.stdout = sys.stderr
    for job in map(json.loads, sys.stdin):
        try:
            answer = {"value": asyncio.run(load(job["file"])[job["function"]](**job["arguments"]))}
        except BaseException:  # a client that cannot survive a refusal often ends in CancelledError
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(asyncio.run(agent(**json.loads(sys.argv[1])))))
    else:
        serve_jobs()
