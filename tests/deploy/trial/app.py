"""An ordinary Microsoft Agent Framework app."""

import asyncio

import requests
from agent_framework import Agent, MCPStreamableHTTPTool
from agent_framework.openai import OpenAIChatClient


async def main():
    print("requests got", requests.get("https://servers/none").status_code)  # as azure-identity would
    client = OpenAIChatClient(model="scripted", base_url="https://servers/model/v1", api_key="static")
    async with MCPStreamableHTTPTool("notes", url="https://servers/mcp", load_prompts=False) as notes:
        print((await Agent(client, tools=[notes]).run("Read the plan, then delete it.")).text)


asyncio.run(main())
