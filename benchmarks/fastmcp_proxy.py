"""FastMCP's proxy, with one session to the server for all calls: its cheapest form."""

import asyncio
import sys

from fastmcp import Client
from fastmcp.server import create_proxy


async def serve(backend: str, port: str) -> None:
    async with Client(backend) as session:
        await create_proxy(session).run_http_async(
            host="127.0.0.1", port=int(port), json_response=True, show_banner=False, log_level="error"
        )


asyncio.run(serve(*sys.argv[1:]))
