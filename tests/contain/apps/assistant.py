"""A MAF agent behind an AG-UI host, written as MAF's samples are. It knows nothing of the guard."""

import contextlib
import os

import aiohttp
import httpx
import redis
import requests
import uvicorn
from agent_framework import Agent, MCPStdioTool
from agent_framework.openai import OpenAIChatCompletionClient
from agent_framework_ag_ui import add_agent_framework_fastapi_endpoint
from dotenv import load_dotenv
from fastapi import FastAPI

load_dotenv()


async def get_page(library: str, target: str) -> str:
    """Fetch a page."""
    if library == "aiohttp":
        async with aiohttp.ClientSession() as session, session.get(target) as reply:
            return await reply.text()
    return (httpx.get(target, trust_env=False) if library == "httpx" else requests.get(target)).text


def get_visits() -> str:
    """Count this visit."""
    with redis.Redis.from_url(os.environ["REDIS_URL"]) as store:
        return str(store.incr("visits"))


@contextlib.asynccontextmanager
async def lifespan(site):
    async with MCPStdioTool("notes", command="npx", args=["--offline", "notes-server"]) as notes:
        agent = Agent(OpenAIChatCompletionClient(model="scripted"), tools=[get_page, get_visits, notes])
        add_agent_framework_fastapi_endpoint(site, agent, "/", single_user=True)
        print("ready", flush=True)
        yield


uvicorn.run(FastAPI(lifespan=lifespan), port=int(os.environ["PORT"]), log_level="warning")
