"""An agent with an MCP server and a local tool that takes its time."""

import asyncio

import agent_framework as maf
from agent_framework.openai import OpenAIChatCompletionClient


async def think(seconds: float) -> str:
    """Take a while."""
    await asyncio.sleep(seconds)
    return "done"


async def run(prompt, model_url, mcp):
    client = OpenAIChatCompletionClient(model="scripted", api_key="no-key", base_url=model_url)
    async with maf.MCPStreamableHTTPTool("notes", url=mcp) as notes, client.client:
        return (await maf.Agent(client, name="helper", tools=[think, notes]).run(prompt)).text
