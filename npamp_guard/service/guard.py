"""One running guard: its sides, the console and health routes, and how it stops."""

import asyncio
import contextlib
import logging
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

from npamp_guard.engine.judge import Services
from npamp_guard.service.chores import Chores, repeating
from npamp_guard.service.listeners import Listeners
from npamp_guard.service.peer_file import PeerFile, Peers
from npamp_guard.service.sides import Sides, SideStarter
from npamp_guard.state import StateUnavailable

log = logging.getLogger(__name__)

FLUSH_SECONDS = 0.1  # for the last answers to leave their buffers


class Guard:
    def __init__(
        self, services: Services, sides: Sides, listeners: Listeners, chores: Chores, scratch: Path
    ) -> None:
        self.services = services
        self.sides = sides
        self.listeners = listeners
        self.chores = chores
        self.scratch = scratch  # a private folder that lasts as long as the guard
        self._draining = False

    def follow(self, file: PeerFile) -> None:
        in_use = file.current

        def reload() -> None:
            nonlocal in_use
            file.refresh()
            if file.current is not in_use:
                self._use(file.current)
                in_use = file.current
                log.info("Read the peers in %s again. Other keys take effect at the next start.", file.path)

        self.chores.add(reload)

    def _use(self, peers: Peers) -> None:
        if self.sides.listener is not None:
            self.sides.listener.update(peers.admitted)
        if self.sides.dialler is not None:
            self.sides.dialler.update(peers.dialled)
        elif peers.dialled and self.sides.ingress is not None:
            log.warning("This ingress started with no peers, and forwards directly until it is restarted")
        self.services.evidence.note("peers_reloaded")

    async def is_ready(self) -> bool:
        try:
            await self.services.store.ping()
        except StateUnavailable:
            return False
        dialler = self.sides.dialler
        has_a_way = dialler is None or any(peer.connected for peer in dialler.status())
        return not self._draining and has_a_way and self.services.evidence.healthy

    async def drain(self) -> None:
        """Admit no more peers, and give calls in flight `limits.drain_seconds` to finish."""
        self._draining = True
        if self.sides.dialler is not None:
            self.sides.dialler.expect_loss()
        if self.sides.listener is not None:
            self.sides.listener.stop_accepting()
        seconds = self.services.settings.limits.drain_seconds
        deadline = time.monotonic() + seconds
        while self.sides.busy and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        if self.sides.busy:
            log.warning("Stopping with calls still open after %g s (`limits.drain_seconds`)", seconds)
        await asyncio.sleep(FLUSH_SECONDS)


@contextlib.asynccontextmanager
async def open_guard(
    services: Services,
    config: Path | None,
    *,
    listeners: Listeners | None = None,
    loopback_pair: bool = False,
    reuse_port: bool = False,
    has_other_addons: bool = False,
) -> AsyncIterator[Guard]:
    """Starts all but the ingress's own listeners. The peers in `config` are reloaded when it is saved."""
    async with contextlib.AsyncExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="npamp-guard-")))
        chores, listeners = await stack.enter_async_context(repeating()), listeners or Listeners()
        starter = SideStarter(services, listeners, chores, stack, scratch, reuse_port, has_other_addons)
        sides = await (starter.loopback_pair() if loopback_pair else starter.as_configured())
        guard = Guard(services, sides, listeners, chores, scratch)
        await _start_console_and_health(guard, stack)
        if config is not None:
            guard.follow(PeerFile(config, services.settings))
        yield guard


async def _start_console_and_health(guard: Guard, stack: contextlib.AsyncExitStack) -> None:
    services, settings = guard.services, guard.services.settings
    if settings.console is None and settings.health is None:
        return
    from npamp_guard.console import start_console, start_health  # loads a web server

    if settings.console is not None:
        console = await start_console(settings, services.store, services.evidence, guard.sides.peers)
        stack.push_async_callback(console.close)
        guard.listeners.add("console", console.address)
        print(f"npamp-guard: console at {console.url}", file=sys.stderr, flush=True)
    if settings.health is not None:
        health = await start_health(settings.health.listen, services.evidence, guard.is_ready)
        stack.push_async_callback(health.close)
        guard.listeners.add("health", health.address)
