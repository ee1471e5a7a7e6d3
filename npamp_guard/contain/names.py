"""The sandbox's DNS server. It asks nobody: each name gets a made-up address that leads to the guard."""

import asyncio
import ipaddress
import re
import socket
from typing import cast

from dnslib import QTYPE, RCODE, RR, A, DNSError, DNSRecord

from npamp_guard.contain.inside.network import NAME_SERVER
from npamp_guard.net.destinations import literal_addresses

_ADDRESSES = ipaddress.ip_network("198.19.0.0/16")  # set aside for benchmarks (RFC 2544), so nobody's own
_HOST_NAME = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_TTL_SECONDS = 3600


def resolver_files() -> dict[str, bytes]:
    """The host's own names are left to the guard, so that a connection to one is judged by that name."""
    hosts = f"127.0.0.1 localhost\n::1 localhost\n127.0.0.1 {socket.gethostname()}\n"
    return {"/etc/resolv.conf": f"nameserver {NAME_SERVER}\n".encode(), "/etc/hosts": hosts.encode()}


class NameServer(asyncio.DatagramProtocol):
    def __init__(self) -> None:
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def name_at(self, address: str) -> str | None:
        return self._names.get(address)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.DatagramTransport, transport)

    def datagram_received(self, data: bytes, sender: tuple[str, int]) -> None:
        if answer := self.answer(data):
            self._transport.sendto(answer, sender)

    def answer(self, data: bytes) -> bytes | None:
        try:
            query = DNSRecord.parse(data)
            reply, name = query.reply(), str(query.q.qname).lower().removesuffix(".")
            if not _HOST_NAME.fullmatch(name):
                reply.header.rcode = RCODE.NXDOMAIN
            elif query.q.qtype == QTYPE.A:
                if address := self._address_of(name):
                    reply.add_answer(RR(query.q.qname, rdata=A(address), ttl=_TTL_SECONDS))
                else:
                    reply.header.rcode = RCODE.SERVFAIL
            return bytes(reply.pack())
        except (DNSError, RecursionError, ValueError):
            return None

    def _address_of(self, name: str) -> str | None:
        """None once all addresses are taken. To reuse one would send a connection to the wrong server."""
        if literal := literal_addresses(name):
            return literal[0]
        if name not in self._addresses and len(self._addresses) < _ADDRESSES.num_addresses - 2:
            self._addresses[name] = str(_ADDRESSES[len(self._addresses) + 1])
            self._names[self._addresses[name]] = name
        return self._addresses.get(name)
