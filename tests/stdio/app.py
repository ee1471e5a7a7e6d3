"""An ordinary MAF app with stdio servers: python app.py MODEL_URL PROMPT SERVER_AS_JSON..."""

import asyncio
import contextlib
import json
import sys

from agent_framework import Agent, MCPStdioTool
from agent_framework.openai import OpenAIChatCompletionClient


async def main(model_url, prompt, *servers):
    async with contextlib.AsyncExitStack() as stack:
        tools = [
            await stack.enter_async_context(MCPStdioTool(f"server{number}", command=command, args=args))
            for number, (command, *args) in enumerate(map(json.loads, servers))
        ]
        client = OpenAIChatCompletionClient(model="scripted", api_key="no-key", base_url=model_url)
        print((await Agent(client, name="helper", tools=tools).run(prompt)).text)


asyncio.run(main(*sys.argv[1:]))
