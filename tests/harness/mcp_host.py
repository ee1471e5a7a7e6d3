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

from mcp import types
from mcp.server.mcpserver import Context, Elicit, Resolve, Sample
from pydantic import BaseModel
from starlette.responses import JSONResponse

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


class McpHost(Host):
    """`revision` is the newest that it speaks, or `sse` for the legacy transport. `options` go to the SDK."""

    def __init__(self, revision="2026-07-28", port=0, **options):
        self.ran = []  # the names of the tools that ran
        self.server = full_server(self.ran)
        if revision == "sse":
            app, path = self.server.sse_app(**options), options.get("sse_path", "/sse")
        else:
            app, path = self.server.streamable_http_app(**options), "/mcp"
        super().__init__(_before_2026(app) if revision == "2025-11-25" else app, port)
        self.url = self.origin + path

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
