"""The netlink requests that the sandbox's network needs (rtnetlink(7), linux/netfilter/nfnetlink_log.h)."""

import os
import socket
import struct
from collections.abc import Iterator

_NETLINK_NETFILTER = 12
_RTM_NEWLINK, _RTM_NEWADDR, _RTM_NEWROUTE, _NFULNL_MSG_CONFIG = 16, 20, 24, 0x401
_REQUEST_WITH_ACK, _CREATE = 0x5, 0x400
_IFA_LOCAL, _RTA_OIF, _RTA_PREFSRC = 2, 4, 7
_NFULA_CFG_CMD, _NFULA_CFG_MODE, _NFULA_PAYLOAD = 1, 2, 9
_LOOPBACK_INDEX, _IFF_UP = 1, 1
_TABLE_LOCAL, _PROTOCOL_BOOT, _SCOPE_HOST, _RTN_LOCAL = 255, 3, 254, 2
_HEADER = struct.Struct("IHH8x")
_LOG_HEADERS = _HEADER.size + 4  # with nfgenmsg


def bring_loopback_up() -> None:
    _change_routing(_RTM_NEWLINK, struct.pack("4xiII", _LOOPBACK_INDEX, _IFF_UP, _IFF_UP))


def add_loopback_address(address: str, prefix_length: int) -> None:
    head = struct.pack("BBxBi", socket.AF_INET, prefix_length, _SCOPE_HOST, _LOOPBACK_INDEX)
    _change_routing(_RTM_NEWADDR, head + _attribute(_IFA_LOCAL, socket.inet_aton(address)))


def make_every_address_local(family: socket.AddressFamily, source: str) -> None:
    """`ip route add local default dev lo src SOURCE`."""
    head = struct.pack("B3x4B4x", family, _TABLE_LOCAL, _PROTOCOL_BOOT, _SCOPE_HOST, _RTN_LOCAL)
    device = _attribute(_RTA_OIF, struct.pack("i", _LOOPBACK_INDEX))
    _change_routing(_RTM_NEWROUTE, head + device + _attribute(_RTA_PREFSRC, socket.inet_pton(family, source)))


def open_packet_log(group: int) -> socket.socket:
    """Receives the whole of each packet that a firewall rule logs to `group`."""
    log = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
    bind, copy_packets = _attribute(_NFULA_CFG_CMD, b"\1"), _attribute(_NFULA_CFG_MODE, b"\0\0\0\0\2\0")
    _request(log, _NFULNL_MSG_CONFIG, 0, struct.pack("!2xH", group) + bind + copy_packets)
    return log


def logged_packets(messages: bytes) -> Iterator[bytes]:
    while messages:
        length, _, _ = _HEADER.unpack_from(messages)
        attributes, messages = messages[_LOG_HEADERS:length], messages[_aligned(length) :]
        while attributes:
            size, kind = struct.unpack_from("HH", attributes)
            if kind == _NFULA_PAYLOAD:
                yield attributes[4:size]
            attributes = attributes[_aligned(size) :]


def _change_routing(kind: int, body: bytes) -> None:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as routing:
        _request(routing, kind, _CREATE, body)


def _request(kernel: socket.socket, kind: int, flags: int, body: bytes) -> None:
    kernel.send(_HEADER.pack(_HEADER.size + len(body), kind, _REQUEST_WITH_ACK | flags) + body)
    if error := -struct.unpack_from("i", kernel.recv(4096), _HEADER.size)[0]:
        raise OSError(error, os.strerror(error), "netlink")


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value.ljust(_aligned(len(value)), b"\0")


def _aligned(length: int) -> int:
    return (length + 3) & ~3
