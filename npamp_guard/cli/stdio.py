import asyncio
import contextlib
import logging
import secrets
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from npamp_guard.cli import guard_options as options
from npamp_guard.cli.child import Child
from npamp_guard.cli.lines import LineSocket
from npamp_guard.cli.options import ConfigOption
from npamp_guard.core.calls import Call, Effect, Protocol, Side
from npamp_guard.core.errors import SocketClosed
from npamp_guard.core.permit import NoRoute
from npamp_guard.policy import mask_secrets
from npamp_guard.protocols.mcp.socket_transport import JudgedSocket
from npamp_guard.service.basics import chosen_settings, open_services
from npamp_guard.settings.model import Settings

CONTEXT = options.WRAPS_A_COMMAND
LINGER_SECONDS = 5  # for a server to finish once its input has ended


def command(
    server: options.CommandArgument,
    policy: options.PolicyOption = None,
    config: ConfigOption = None,
    name: Annotated[
        str | None,
        typer.Option(help="Call the server `stdio:NAME` in rules and pins.", show_default="its command line"),
    ] = None,
    observe: options.ObserveOption = False,
    record_arguments: options.RecordOption = False,
) -> None:
    """Wrap a local MCP server that speaks over standard input and output."""
    settings = options.with_flags(
        chosen_settings(config, policy), observe=observe, record_arguments=record_arguments
    )
    options.log_to_stderr(logging.WARNING)
    name = name or mask_secrets(shlex.join([Path(server[0]).name, *server[1:]]))
    raise typer.Exit(asyncio.run(_wrap(settings, server, f"stdio:{name}")))


async def _wrap(settings: Settings, server: list[str], url: str) -> int:
    child, limit = Child(), settings.limits.body_bytes
    async with open_services(settings, run_id=secrets.token_hex(8), terminate=child.terminate) as services:
        if (status := child.start(server, stdin=subprocess.PIPE, stdout=subprocess.PIPE)) is not None:
            return status
        assert child.process and child.process.stdin and child.process.stdout
        opener = Call(
            Protocol.MCP, "connect", Effect.READ_ONLY, url=url, server=url, agent=services.default_agent
        )
        pipes = LineSocket(child.process.stdout, child.process.stdin, limit)
        judged = JudgedSocket(services.pipeline(Side.INGRESS, NoRoute()).context_for(opener), pipes)
        app = LineSocket(sys.stdin.buffer, sys.stdout.buffer, limit)

        async def to_server() -> None:
            with contextlib.suppress(SocketClosed):
                while True:
                    await judged.send(await app.receive())
            pipes.close()
            await asyncio.sleep(LINGER_SECONDS)
            child.end()

        forwarding = asyncio.create_task(to_server())
        with contextlib.suppress(SocketClosed):
            while True:
                await app.send(await judged.receive())
        judged.close()
        asyncio.get_running_loop().call_later(LINGER_SECONDS, child.end)
        status = await child.status()
        forwarding.cancel()
        return status
