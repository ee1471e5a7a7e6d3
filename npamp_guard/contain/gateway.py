"""Serves the connections that the sandbox redirects: HTTP goes to the proxy, the rest is judged here."""

import asyncio
import base64
import contextlib
import socket
from collections.abc import Collection
from urllib.parse import unquote, urlsplit

from npamp_guard.contain.limits import SNIFFED_BYTES
from npamp_guard.contain.names import NameServer
from npamp_guard.contain.raw_tcp import RawTcp
from npamp_guard.contain.relay import Connection, relay
from npamp_guard.contain.sniffing import Opening, sniff
from npamp_guard.net.destinations import literal_addresses
from npamp_guard.settings.values import Address


class Gateway:
    """To the proxy it is a client like any other, so a redirected call is judged as a proxied one is."""

    def __init__(
        self, proxy_url: str, listeners: Collection[Address], names: NameServer, raw: RawTcp, patience: float
    ) -> None:
        """`listeners` are the guard's own for the app. `patience` is how long a client may stay silent."""
        proxy = urlsplit(proxy_url)
        self._proxy = Address(proxy.hostname or "", proxy.port or 0)
        user = base64.b64encode(unquote(proxy.netloc.rpartition("@")[0]).encode())
        self._credentials = b"Proxy-Authorization: Basic %b\r\n" % user if user else b""
        self._listeners = {self._proxy, *(Address(_dialled(host), port) for host, port in listeners)}
        self._names, self._raw, self._patience = names, raw, patience

    async def serve(self, app: Connection) -> None:
        host, port = app.writer.get_extra_info("sockname")[:2]
        destination = Address(self._names.name_at(host) or host, port)
        if destination in self._listeners:
            await relay(app, Connection(*await asyncio.open_connection(*destination)))
        elif self._raw.is_waived(destination):  # at once, because some servers speak first
            await self._raw.serve(app, destination, b"")
        else:
            start, opening = await self._read_start(app.reader)
            if opening.is_web:
                await self._through_proxy(app, _by_name(destination, opening.host), start)
            else:
                await self._raw.serve(app, destination, start)

    async def _read_start(self, reader: asyncio.StreamReader) -> tuple[bytes, Opening]:
        start = b""
        with contextlib.suppress(OSError):  # a timeout too
            async with asyncio.timeout(self._patience):
                while more := await reader.read(SNIFFED_BYTES - len(start)):
                    if opening := sniff(start := start + more):
                        return start, opening
        return start, Opening(is_web=False)

    async def _through_proxy(self, app: Connection, destination: Address, start: bytes) -> None:
        proxy = Connection(*await asyncio.open_connection(*self._proxy))
        with contextlib.closing(proxy.writer):
            target = str(destination).encode()
            proxy.writer.write(
                b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (target, target, self._credentials)
            )
            if (await proxy.reader.readuntil(b"\r\n\r\n")).split()[1] == b"200":
                proxy.writer.write(start)
                await relay(app, proxy)


def _dialled(bound: str) -> str:
    return "127.0.0.1" if bound in ("0.0.0.0", "localhost") else bound


def _by_name(destination: Address, named: str | None) -> Address:
    """A client resolves the machine's own names by itself, and rules are written with those names."""
    if named is None or not destination.is_loopback:
        return destination
    is_own = destination.host in literal_addresses(named) or named in (
        "0.0.0.0",
        socket.gethostname().lower(),
    )
    return Address(named, destination.port) if is_own else destination
