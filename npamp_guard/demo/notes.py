"""A real MCP server with a tool of each kind. It notes every tool that runs."""

from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

READ = ToolAnnotations(read_only_hint=True, open_world_hint=False)
WRITE = ToolAnnotations(read_only_hint=False, destructive_hint=False, idempotent_hint=False)
DESTROY = ToolAnnotations(read_only_hint=False, destructive_hint=True)


def notes_server(ran: list[str]) -> MCPServer[Any]:
    server: MCPServer[Any] = MCPServer("notes", log_level=None)
    notes = {"plan": "Ship on Friday."}

    @server.tool(annotations=READ, structured_output=False)
    async def read_note(name: str) -> str:
        """Read a note."""
        ran.append("read_note")
        return notes.get(name, "There is no such note.")

    @server.tool(annotations=WRITE, structured_output=False)
    async def add_note(name: str, text: str) -> str:
        """Add text to a note."""
        ran.append("add_note")
        notes[name] = notes.get(name, "") + text
        return f"Added to {name}."

    @server.tool(annotations=DESTROY, structured_output=False)
    async def delete_note(name: str) -> str:
        """Delete a note."""
        ran.append("delete_note")
        notes.pop(name, None)
        return f"Deleted {name}."

    @server.tool(structured_output=False)
    async def tidy_up() -> str:
        """Tidy up. No annotation says that this empties the notebook."""
        ran.append("tidy_up")
        notes.clear()
        return "All tidy."

    return server
