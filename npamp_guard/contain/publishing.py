"""`--publish`: a port on the host's loopback that leads to the app's own listener."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterator

from npamp_guard.contain.relay import Connection, relay
from npamp_guard.core.errors import CannotListen

_LOOPBACKS = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
_RETRY_SECONDS = 0.05

type NewSocket = Callable[[socket.AddressFamily], Awaitable[socket.socket]]


def listeners_for(port: int) -> Iterator[socket.socket]:
    try:
        yield socket.create_server((_LOOPBACKS[socket.AF_INET], port))
    except OSError as error:
        raise CannotListen(f"127.0.0.1:{port}, for --publish", error) from None
    with contextlib.suppress(OSError):
        yield socket.create_server((_LOOPBACKS[socket.AF_INET6], port), family=socket.AF_INET6)


async def serve_visitor(new_socket: NewSocket, has_ipv6: bool, patience: float, visitor: Connection) -> None:
    """The port is open before the app has started, so a visitor waits for it, for up to `patience`."""
    port = visitor.writer.get_extra_info("sockname")[1]
    families = list(_LOOPBACKS)[: 1 + has_ipv6]
    async with asyncio.timeout(patience):
        while (app := await _connect_inside(new_socket, families, port)) is None:
            await asyncio.sleep(_RETRY_SECONDS)
    await relay(visitor, app)


async def _connect_inside(
    new_socket: NewSocket, families: list[socket.AddressFamily], port: int
) -> Connection | None:
    for family in families:
        with contextlib.suppress(ConnectionRefusedError), await new_socket(family) as inside:
            inside.setblocking(False)
            await asyncio.get_running_loop().sock_connect(inside, (_LOOPBACKS[family], port))
            return Connection(*await asyncio.open_connection(sock=inside.dup()))
    return None
