"""`--workers N`: processes that share their listening ports, and a parent that replaces any that die."""

import contextlib
import logging
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from npamp_guard.core.errors import CannotListen, InputError
from npamp_guard.service.guard import Guard
from npamp_guard.service.listeners import Bound, announce, listeners_in
from npamp_guard.settings.model import Settings
from npamp_guard.settings.values import Address

log = logging.getLogger(__name__)

MAX_WORKERS = 256
RESTART_SECONDS = 1.0

type Work = Callable[[Settings, int, Callable[[Guard], None]], None]


def supervise(settings: Settings, count: int, work: Work) -> int:
    """Worker 0 also serves the console and the health routes."""
    with contextlib.ExitStack() as held_ports:
        pool = _Pool(_with_ports_fixed(settings, held_ports), work)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, pool.stop)
        try:
            # One at a time: the first makes the CA, the key and the database for the rest.
            if not all(pool.start(worker) for worker in range(count)):
                return 0 if pool.stopping else 2
            announce(pool.addresses)
            pool.keep_running()
            return 0
        finally:
            pool.stop()
            pool.join()


class _Pool:
    def __init__(self, settings: Settings, work: Work) -> None:
        self.addresses: Bound = ()
        self.stopping = False
        self._settings = settings
        self._work = work
        self._processes: dict[int, BaseProcess] = {}

    def start(self, worker: int) -> bool:
        if self.stopping:
            return False
        fork = multiprocessing.get_context("fork")
        hear, tell = fork.Pipe(duplex=False)
        self._processes[worker] = fork.Process(target=self._live, args=(worker, tell, os.getpid()))
        self._processes[worker].start()
        tell.close()
        try:
            addresses: Bound = hear.recv()
        except EOFError:
            return False
        finally:
            hear.close()
        if worker == 0:
            self.addresses = addresses
            self._settings = _with_own_routes_fixed(self._settings, dict(addresses))
        return True

    def keep_running(self) -> None:
        while not self.stopping:
            wait([process.sentinel for process in self._processes.values()])
            for worker, process in list(self._processes.items()):
                if not process.is_alive() and not self.stopping:
                    log.error(
                        "Worker %d ended with status %s, and is started again", worker, process.exitcode
                    )
                    if not self.start(worker):
                        time.sleep(RESTART_SECONDS)

    def stop(self, *_: object) -> None:
        self.stopping = True
        for process in self._processes.values():
            if process.pid is not None:
                process.terminate()

    def join(self) -> None:
        for process in self._processes.values():
            process.join()

    def _live(self, worker: int, tell: Connection, parent: int) -> None:
        def stop_if_orphaned() -> None:
            if os.getppid() != parent:
                signal.raise_signal(signal.SIGTERM)

        def on_ready(guard: Guard) -> None:
            for name, address in self.addresses if worker else ():
                if name in ("console", "health"):
                    guard.listeners.add(name, address)
            guard.chores.add(stop_if_orphaned)
            tell.send(guard.listeners.bound)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        settings = self._settings.model_copy(update={"console": None, "health": None} if worker else {})
        try:
            self._work(settings, worker, on_ready)
        except (InputError, OSError) as error:
            sys.exit(f"npamp-guard: {error}")


def _with_ports_fixed(settings: Settings, held: contextlib.ExitStack) -> Settings:
    """Port 0 must become one port for all. It stays bound, not listening, so that restarts find it free."""

    def fixed(address: Address) -> Address:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        claim = held.enter_context(socket.socket(family))
        claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            claim.bind(address)  # before SO_REUSEPORT, or it would join another guard that has this port
        except OSError as error:
            raise CannotListen(address, error) from None
        claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        return Address(address.host, claim.getsockname()[1])

    ingress, egress = settings.ingress, settings.egress
    if ingress is not None:
        singles = {name: fixed(address) for name, _, address in listeners_in(ingress) if name != "reverse"}
        reverse = tuple(entry.model_copy(update={"listen": fixed(entry.listen)}) for entry in ingress.reverse)
        places = {
            "listen": singles.get("ingress"),
            "transparent": singles.get("transparent"),
            "reverse": reverse,
        }
        ingress = ingress.model_copy(update=places)
    if egress is not None:
        egress = egress.model_copy(update={"listen": fixed(egress.listen)})
    return settings.model_copy(update={"ingress": ingress, "egress": egress})


def _with_own_routes_fixed(settings: Settings, bound: dict[str, Address]) -> Settings:
    """A restarted worker 0 must come back where the others know to refuse calls."""
    sections = {"console": settings.console, "health": settings.health}
    return settings.model_copy(
        update={
            name: section.model_copy(update={"listen": bound[name]})
            for name, section in sections.items()
            if section
        }
    )
