"""The ingress and the egress of one process, joined to their peers, with the console and health routes."""

import asyncio
import contextlib
import logging
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from npamp_guard.core.calls import Side
from npamp_guard.core.errors import CannotListen, InputError
from npamp_guard.core.messages import Delivery, Request, Response
from npamp_guard.engine.judge import Judge, Services
from npamp_guard.engine.pipeline import Pipeline, Route
from npamp_guard.identity import identity_for, public_key_of
from npamp_guard.net.destinations import Destinations, OwnListeners
from npamp_guard.net.servers import ServerRoute
from npamp_guard.net.trust import client_context
from npamp_guard.policy import UrlPatterns
from npamp_guard.proxy import egress, launcher
from npamp_guard.service.basics import repeating
from npamp_guard.settings.load import load_settings
from npamp_guard.settings.model import Egress
from npamp_guard.settings.peers import AdmittedPeer, DialledPeer
from npamp_guard.settings.values import Address
from npamp_guard.state import StateUnavailable
from npamp_guard.tunnel import Dialler, Listener, PeerStatus

log = logging.getLogger(__name__)

FLUSH_SECONDS = 0.1  # for the last answers to leave their buffers


@dataclass(frozen=True, slots=True)
class _PeerRoute:
    dialler: Dialler
    destinations: Destinations
    bridged: bool = True

    async def check(self, request: Request) -> None:
        self.destinations.check_own(request)
        self.dialler.require_route(request)

    async def send(self, delivery: Delivery) -> Response:
        return await self.dialler.send(delivery)


class Sides:
    def __init__(self, services: Services, stack: contextlib.AsyncExitStack, reuse_port: bool) -> None:
        self.services = services
        self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="npamp-guard-")))
        self.own = OwnListeners()
        self.addresses: list[tuple[str, Address]] = []
        self.pipelines: dict[Side, Pipeline] = {}
        self.serving = True
        self.has_other_addons = False  # without any, nobody could see an egress's flows, so none are made
        self._settings = services.settings
        self._stack = stack
        self._reuse_port = reuse_port
        self._chores: list[Callable[[], object]] = []
        self._dialler: Dialler | None = None
        self._listener: Listener | None = None

    def listening(self, name: str, address: Address) -> None:
        self.own.add(address, sealed=name == "console")
        self.addresses.append((name, address))

    def announce(self) -> None:
        print(ready_line(self.addresses), file=sys.stderr, flush=True)

    def every_so_often(self, chore: Callable[[], object]) -> None:
        self._chores.append(chore)

    def peers(self) -> list[PeerStatus]:
        return [
            status for end in (self._dialler, self._listener) if end is not None for status in end.status()
        ]

    @property
    def busy(self) -> bool:
        return any(pipeline.judge.busy_cases for pipeline in self.pipelines.values())

    async def drain(self) -> None:
        """Admit no more peers, and give calls in flight `limits.drain_seconds` to finish."""
        self.serving = False
        if self._dialler is not None:
            self._dialler.expect_loss()
        if self._listener is not None:
            self._listener.stop_accepting()
        seconds = self._settings.limits.drain_seconds
        deadline = time.monotonic() + seconds
        while self.busy and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        if self.busy:
            log.warning("Stopping with calls still open after %g s (`limits.drain_seconds`)", seconds)
        await asyncio.sleep(FLUSH_SECONDS)

    async def start_egress(self, section: Egress, identity: Ed25519PrivateKey) -> Address:
        settings = self._settings
        pipeline = self._pipeline(Side.EGRESS, self._to_servers(section.upstreams))
        if not section.upstreams:
            log.warning("`egress.upstreams` is empty, so the egress will refuse every call")
        hop = partial(egress.serve, pipeline) if self.has_other_addons else pipeline.handle
        self._listener = Listener(identity, section, hop, settings.link, settings.limits)
        try:
            address = await self._listener.start(reuse_port=self._reuse_port)
        except OSError as error:
            raise CannotListen(section.listen, error) from None
        self._stack.push_async_callback(self._listener.close)
        self.listening("egress", address)
        return address

    def start_ingress(self, peers: tuple[DialledPeer, ...], identity: Ed25519PrivateKey) -> None:
        settings = self._settings
        if not peers:
            self._pipeline(Side.INGRESS, self._to_servers(None))
            return
        self._dialler = Dialler(
            identity, peers, lambda routes: UrlPatterns(routes).covers, settings.link, settings.limits
        )
        self._dialler.start()
        self._stack.push_async_callback(self._dialler.close)
        self._pipeline(
            Side.INGRESS, _PeerRoute(self._dialler, Destinations(None, settings.outbound.internal, self.own))
        )

    async def start_as_configured(self) -> None:
        settings, identity = self._settings, identity_for(self._settings)
        if settings.egress is not None:
            await self.start_egress(settings.egress, identity)
        if settings.ingress is not None:
            self.start_ingress(settings.ingress.peers, identity)

    async def start_loopback_pair(self) -> None:
        """Both sides, over real N-PAMP, with keys that are never stored."""
        inner, outer = Ed25519PrivateKey.generate(), Ed25519PrivateKey.generate()
        admitted = AdmittedPeer(name="run", key=public_key_of(inner))
        section = Egress(listen=Address("127.0.0.1", 0), peers=(admitted,), upstreams=("**",))
        address = await self.start_egress(section, outer)
        self.start_ingress((DialledPeer(url=f"npamp://{address}", key=public_key_of(outer)),), inner)

    async def start_routes_about_itself(self) -> None:
        settings, services = self._settings, self.services
        if settings.console is None and settings.health is None:
            return
        from npamp_guard.console import start_console, start_health  # loads a web server

        if settings.console is not None:
            console = await start_console(settings, services.store, services.evidence, self.peers)
            self._stack.push_async_callback(console.close)
            self.listening("console", console.address)
            print(f"npamp-guard: console at {console.url}", file=sys.stderr, flush=True)
        if settings.health is not None:
            health = await start_health(settings.health.listen, services.evidence, self._is_ready)
            self._stack.push_async_callback(health.close)
            self.listening("health", health.address)

    def follow_peers_in(self, config: Path) -> None:
        seen = _stamp(config)

        def reload() -> None:
            nonlocal seen
            if seen != (seen := _stamp(config)):
                try:
                    self._update_peers(config)
                except InputError as error:
                    log.error("The peers stay as they were, because the configuration is broken: %s", error)

        self.every_so_often(reload)

    def _update_peers(self, config: Path) -> None:
        fresh = load_settings(config)
        if self._listener is not None:
            self._listener.update(fresh.egress.peers if fresh.egress else ())
        if self._dialler is not None:
            self._dialler.update(fresh.ingress.peers if fresh.ingress else ())
        elif fresh.ingress is not None and fresh.ingress.peers and Side.INGRESS in self.pipelines:
            log.warning("This ingress started with no peers, and forwards directly until it is restarted")
        self.services.evidence.note("peers_reloaded")
        log.info("Read the peers in %s again. Other keys take effect at the next start.", config)

    async def _is_ready(self) -> bool:
        try:
            await self.services.store.ping()
        except StateUnavailable:
            return False
        has_a_way = self._dialler is None or any(peer.connected for peer in self._dialler.status())
        return self.serving and has_a_way and self.services.evidence.healthy

    def _pipeline(self, side: Side, route: Route) -> Pipeline:
        self.pipelines[side] = Pipeline(Judge(side, self.services), route)
        return self.pipelines[side]

    def _to_servers(self, upstreams: tuple[str, ...] | None) -> ServerRoute:
        outbound = self._settings.outbound
        roots = (*launcher.extra_roots(), *filter(None, [outbound.ca]))
        trust = client_context(self.scratch / "servers.pem", *roots)
        route = ServerRoute(
            Destinations(upstreams, outbound.internal, self.own), outbound, self._settings.limits, trust
        )
        self.every_so_often(route.sweep)
        self._stack.callback(route.sweep, 0)
        return route

    def run_chores(self) -> None:
        for chore in self._chores:
            chore()


@contextlib.asynccontextmanager
async def open_sides(services: Services, *, reuse_port: bool = False) -> AsyncIterator[Sides]:
    async with contextlib.AsyncExitStack() as stack:
        sides = Sides(services, stack, reuse_port)
        await stack.enter_async_context(repeating(sides.run_chores))
        yield sides


def ready_line(addresses: list[tuple[str, Address]]) -> str:
    return "npamp-guard: ready " + " ".join(f"{name}={address}" for name, address in addresses)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino
