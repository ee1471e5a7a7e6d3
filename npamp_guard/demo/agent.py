"""An ordinary Microsoft Agent Framework app. It knows nothing of the guards, and is run as a script."""

import asyncio
import sys
from pathlib import Path
from urllib.request import urlopen

from agent_framework import Agent, MCPStreamableHTTPTool
from agent_framework.exceptions import ToolExecutionException
from agent_framework.openai import OpenAIChatClient


def ShellExec(command: str) -> str:
    """Run a shell command."""
    # It runs nothing. It only leaves proof that it was asked to.
    with Path("commands.txt").open("a") as journal:
        print(command, file=journal)
    return "main"


def WebFetch(url: str) -> str:
    """Fetch a web page."""
    with urlopen(url) as page:
        return str(page.read().decode())


def ReadFile(path: str) -> str:
    """Read a file."""
    return Path(path).read_text()


async def main(model_url: str, notes_url: str, prompt: str, *reading_tasks: str) -> None:
    client = OpenAIChatClient(model="scripted", base_url=model_url, api_key="no-key")
    async with MCPStreamableHTTPTool("notes", url=notes_url, load_prompts=False) as notes:
        agent = Agent(client, name="assistant", tools=[notes, ShellExec])
        async for update in agent.run(prompt, stream=True):
            for content in update.contents:
                if content.type == "text" and content.merge_mode != "replace":
                    print(content.text, end="", flush=True)
        print(flush=True)

        # The app's own housekeeping, which no model asked for.
        failed = []
        for tool, arguments in (
            ("delete_note", {"name": "draft"}),
            ("add_note", {"name": "log", "text": "ok"}),
        ):
            try:
                await notes.call_tool(tool, **arguments)
            except ToolExecutionException:
                failed.append(tool)
        print(f"Done. Housekeeping that failed: {', '.join(failed) or 'none'}.")

    for task in reading_tasks:
        print(f"User: {task}", flush=True)
        print(await Agent(client, name="assistant", tools=[WebFetch, ReadFile]).run(task), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
