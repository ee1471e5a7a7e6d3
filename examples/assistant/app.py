"""An ordinary Microsoft Agent Framework app that can read files. Nothing in it mentions the guard."""

import asyncio
import sys
from pathlib import Path

from agent_framework import Agent
from agent_framework.openai import OpenAIChatClient


def ListDirectory(path: str) -> str:
    """List the files in a folder."""
    return ", ".join(sorted(str(file) for file in Path(path).iterdir()))


def FileRead(path: str) -> str:
    """Read a text file."""
    return Path(path).read_text()


async def main() -> None:
    question = " ".join(sys.argv[1:]) or "What is in notes/todo.txt and in private/diary.txt?"
    agent = Agent(OpenAIChatClient(), name="assistant", tools=[ListDirectory, FileRead])
    print((await agent.run(question)).text)


if __name__ == "__main__":
    asyncio.run(main())
