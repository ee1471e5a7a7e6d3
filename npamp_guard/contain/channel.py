"""The guard's end of its conversation with the launcher (inside/launcher.py)."""

import asyncio
import contextlib
import os
import pickle
import socket
import sys
import threading
from pathlib import Path

import npamp_guard
from npamp_guard.contain.inside.network import Sockets
from npamp_guard.contain.inside.spec import ALLOW_NAMESPACES, FAILED, MESSAGE_BYTES, NEW_SOCKET, SPEC, Spec
from npamp_guard.contain.requirements import CannotContain

# Isolated, and with the guard's package last, so that nothing in the project is imported in its place.
_START = (
    "import sys; sys.path.append(sys.argv[2]); from npamp_guard.contain.inside.launcher import main; main()"
)


class Channel:
    def __init__(self) -> None:
        self._ours, self._theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._theirs.set_inheritable(True)
        self._one_at_a_time = threading.Lock()

    @property
    def launcher_command(self) -> list[str]:
        root = os.path.dirname(os.path.dirname(npamp_guard.__file__))
        return [sys.executable, "-I", "-S", "-c", _START, str(self._theirs.fileno()), root]

    def launched(self) -> None:
        self._theirs.close()

    async def build(self, launcher: int, spec: Spec) -> Sockets:
        """Returns as the app starts."""
        await asyncio.to_thread(self._receive)
        _map_users(launcher)
        with open(os.memfd_create("spec"), "w+b") as file:
            pickle.dump(spec, file)
            file.seek(0)
            socket.send_fds(self._ours, [SPEC], [file.fileno()])
        return Sockets(*await asyncio.to_thread(self._receive))

    async def new_socket(self, family: socket.AddressFamily) -> socket.socket:
        """A TCP socket in the sandbox's network."""

        def ask() -> socket.socket:
            with self._one_at_a_time:
                self._ours.send(NEW_SOCKET + bytes([family]))
                try:
                    return self._receive()[0]
                except CannotContain:
                    raise ConnectionAbortedError("the app has ended") from None

        return await asyncio.to_thread(ask)

    def close(self) -> None:
        """This ends the sandbox, and all in it."""
        with contextlib.suppress(OSError):  # it is closed already
            self._ours.shutdown(socket.SHUT_RDWR)  # which also wakes a thread that waits on it
        self._ours.close()
        self._theirs.close()

    def _receive(self) -> list[socket.socket]:
        message, descriptors, _, _ = socket.recv_fds(self._ours, MESSAGE_BYTES, len(Sockets._fields))
        if message[:1] in (FAILED, b""):
            raise CannotContain(
                os.fsdecode(message[1:]) or "lost its launcher, which ended with no reason given."
            )
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return [socket.socket(fileno=descriptor) for descriptor in descriptors]


def _map_users(launcher: int) -> None:
    """The app keeps its user and group. Root keeps all of them, so that it can still use others' files."""
    process = Path(f"/proc/{launcher}")
    try:
        for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
            ranges = map(str.split, Path("/proc/self", name).read_text().splitlines())
            try:
                (process / name).write_text(
                    "".join(f"{first} {first} {count}\n" for first, _, count in ranges)
                )
            except PermissionError:
                if name == "gid_map":
                    (process / "setgroups").write_text("deny")
                (process / name).write_text(f"{own} {own} 1\n")
    except OSError as error:
        raise CannotContain(
            f"cannot map the user into its namespace ({error.strerror}). {ALLOW_NAMESPACES}"
        ) from None
