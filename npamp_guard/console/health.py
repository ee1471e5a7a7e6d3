"""/healthz, /readyz and /metrics. They need no token, and show no traffic."""

from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from npamp_guard.console.server import Running, serve
from npamp_guard.settings.values import Address


def start_health(
    address: Address, problems: Callable[[], Awaitable[list[str]]], metrics: Callable[[], Awaitable[bytes]]
) -> Running:
    async def healthz(_: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def readyz(_: Request) -> Response:
        if found := await problems():
            return PlainTextResponse("\n".join(["not ready", *found, ""]), 503)
        return PlainTextResponse("ready\n")

    async def exposition(_: Request) -> Response:
        return Response(await metrics(), media_type="text/plain; version=0.0.4")

    routes = [Route("/healthz", healthz), Route("/readyz", readyz), Route("/metrics", exposition)]
    return serve(Starlette(routes=routes), address, what="`health`")
