"""The demo's MCP server, on the official SDK, with more tools. As a script it serves stdio.

| Tool | Annotated as | Does |
|---|---|---|
| `read_note(name)` | read-only | The note `plan` reads "Ship on Friday." |
| `echo(text)` | read-only | |
| `add_note(name, text)` | a write, not idempotent | |
| `delete_note(name)` | destructive | |
| `tidy_up()` | nothing | |
| `count(steps)` | read-only | Reports progress |
| `wait(seconds)` | read-only | Adds `wait cancelled` to `ran` if it is cancelled |
| `ask_model(question)` | read-only | Sampling |
| `ask_person()` | read-only | Elicitation of a `name` |
"""

import asyncio
import sys
from typing import Annotated

import anyio
from mcp import types
from mcp.server.mcpserver import Context, Elicit, Resolve, Sample
from mcp.shared.message import SessionMessage
from pydantic import BaseModel
from starlette.responses import JSONResponse
from starlette.websockets import WebSocket

from npamp_guard.demo.notes import READ, notes_server
from tests.harness.hosts import Host


class Person(BaseModel):
    name: str


def _sample(question: str) -> Sample:
    message = types.SamplingMessage(role="user", content=types.TextContent(type="text", text=question))
    return Sample([message], max_tokens=50)


def _elicit() -> Elicit[Person]:
    return Elicit("Who is there?", Person)


def full_server(ran):
    server = notes_server(ran)
    read_only = server.tool(annotations=READ, structured_output=False)

    @read_only
    async def echo(text: str) -> str:
        ran.append("echo")
        return text

    @read_only
    async def count(steps: int, context: Context) -> str:
        ran.append("count")
        for step in range(1, steps + 1):
            await context.report_progress(step, steps)
        return f"Counted to {steps}."

    @read_only
    async def wait(seconds: float) -> str:
        ran.append("wait")
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            ran.append("wait cancelled")
            raise
        return "Waited."

    @read_only
    async def ask_model(question: str, answer: Annotated[types.CreateMessageResult, Resolve(_sample)]) -> str:
        ran.append("ask_model")
        return f"The model said {answer.content.text}"

    @read_only
    async def ask_person(person: Annotated[Person, Resolve(_elicit)]) -> str:
        ran.append("ask_person")
        return f"Hello, {person.name}."

    return server


def _before_2026(app):
    """Turn the newest revision away as an older server does, so that clients fall back to a session."""

    async def older(scope, receive, send):
        if (b"mcp-protocol-version", b"2026-07-28") in scope.get("headers", ()):
            error = {"code": -32600, "message": "Bad Request: Missing session ID"}
            await JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 400)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return older


def _over_websocket(server):
    """The transport that SDKs before version 2 had."""

    async def app(scope, receive, send):
        if scope["type"] != "websocket":
            return
        socket = WebSocket(scope, receive, send)
        await socket.accept("mcp")
        to_server, incoming = anyio.create_memory_object_stream()
        outgoing, from_server = anyio.create_memory_object_stream()

        async def answer():
            async for reply in from_server:
                await socket.send_text(reply.message.model_dump_json(by_alias=True, exclude_none=True))

        core = server._lowlevel_server
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(answer)
            tasks.start_soon(core.run, incoming, outgoing, core.create_initialization_options())
            async for text in socket.iter_text():
                await to_server.send(SessionMessage(types.jsonrpc_message_adapter.validate_json(text)))
            tasks.cancel_scope.cancel()

    return app


class McpHost(Host):
    """`revision` is the newest that it speaks, or else `sse` or `websocket`. `options` are the SDK's."""

    def __init__(self, revision="2026-07-28", port=0, **options):
        self.ran = []  # the names of the tools that ran
        self.server = full_server(self.ran)
        if revision == "sse":
            app, path = self.server.sse_app(**options), options.get("sse_path", "/sse")
        elif revision == "websocket":
            app, path = _over_websocket(self.server), "/ws"
        else:
            app, path = self.server.streamable_http_app(**options), "/mcp"
        super().__init__(_before_2026(app) if revision == "2025-11-25" else app, port)
        self.url = f"{'ws' if revision == 'websocket' else 'http'}://{self.address}{path}"

    def calls(self, method="tools/call"):
        """The JSON-RPC messages of this method that arrived, whether or not a tool then ran."""
        posted = [seen.json for seen in self.requests if seen.body.startswith(b"{")]
        return [message for message in posted if message.get("method") == method]


class _Journal:
    """`ran`, for a server in another process: a line in a file for each tool."""

    def __init__(self, path):
        self._path = path

    def append(self, tool):
        with open(self._path, "a") as journal:
            print(tool, file=journal)


if __name__ == "__main__":
    full_server(_Journal(sys.argv[1])).run("stdio")
