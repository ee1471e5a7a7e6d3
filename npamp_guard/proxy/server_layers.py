"""The server's side of mitmproxy: one HTTP/1.1 connection, driven by the guard instead of by a client."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from mitmproxy import connection, ctx, http
from mitmproxy.net.http.validate import validate_headers
from mitmproxy.proxy import commands, events, layer, mode_specs, server, tunnel
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layers import http as core
from mitmproxy.proxy.layers import tls
from mitmproxy.proxy.layers.http._hooks import HttpConnectUpstreamHook
from mitmproxy.proxy.layers.http._upstream_proxy import HttpUpstreamProxy

from npamp_guard.errors import CutShort, NotDelivered
from npamp_guard.messages import Headers
from npamp_guard.proxy.limits import MAX_HEAD_BYTES, WHOLE_BODY_BYTES
from npamp_guard.settings.values import Address
from npamp_guard.streams import Pipe
from npamp_guard.text import printable

type Commands = layer.CommandGenerator[None]

_STREAM_ID = 1  # HTTP/1.1 has one exchange at a time


class OwnClient(connection.Client):
    """Stands as the client of the guard's own connections and flows. No other may dial a server."""

    @classmethod
    def at(cls, name: str = "npamp-guard") -> "OwnClient":
        return cls(
            peername=(name, 0),
            sockname=("npamp-guard", 0),
            timestamp_start=time.time(),
            state=connection.ConnectionState.OPEN,
            proxy_mode=mode_specs.ProxyMode.parse("regular"),
        )


@dataclass(frozen=True, slots=True)
class CorporateProxy:
    scheme: Literal["http", "https"]
    address: Address
    credentials: Headers


@dataclass
class _Batch(events.Event):
    batch: list[core.HttpEvent]


class _Http1Client(core.Http1Client):
    """Fills mitmproxy's gaps: interim responses, trailers, and a bound on the head."""

    def read_headers(self, event: events.ConnectionEvent) -> Commands:
        while isinstance(event, events.DataReceived) and self._interim_head_is_next():
            if self.buf.maybe_extract_lines() is None:
                break
        yield from super().read_headers(event)

    def read_body(self, event: events.Event) -> Commands:
        try:
            yield from super().read_body(event)
        except NotImplementedError:  # trailers, after a complete body; they are not passed on
            yield commands.CloseConnection(self.conn)
            yield core.ReceiveHttp(core.ResponseEndOfMessage(_STREAM_ID))
            self.state = self.done

    def _interim_head_is_next(self) -> bool:
        status = bytes(self.buf._data[9:12])
        return status.startswith(b"1") and status != b"101"

    def _handle_event(self, event: events.Event) -> Commands:
        yield from super()._handle_event(event)
        if len(self.buf) > MAX_HEAD_BYTES:
            raise ValueError(f"the response head is over {MAX_HEAD_BYTES} bytes")


class _Opener(layer.Layer):
    def _handle_event(self, event: events.Event) -> Commands:
        error = yield commands.OpenConnection(self.context.server)
        if not error:
            self._handle_event = _Http1Client(self.context).handle_event  # type: ignore[method-assign]
            yield from self._handle_event(event)
        yield core.RegisterHttpConnection(self.context.server, error)


class _Root(layer.Layer):
    def __init__(self, context: Context, owner: "ServerConnection") -> None:
        super().__init__(context)
        self.owner = owner
        self.child: layer.Layer

    def _handle_event(self, event: events.Event) -> Commands:
        try:
            for part in event.batch if isinstance(event, _Batch) else (event,):
                for command in self.child.handle_event(part):
                    if isinstance(command, core.ReceiveHttp):
                        self.owner.received(command.event)
                    elif isinstance(command, core.RegisterHttpConnection):
                        self.owner.opened(command.err)
                    elif not isinstance(command, commands.Log):  # mitmproxy's messages quote the traffic
                        yield command
        except Exception as error:  # mitmproxy would log it and leave the caller hanging
            self.owner.fail(f"its answer cannot be read ({type(error).__name__})")


class ServerConnection(server.ConnectionHandler):
    def __init__(
        self,
        name: str,
        address: Address,
        tls_name: str | None,
        proxy: CorporateProxy | None,
        *,
        tunnelled: bool,
        on_idle: Callable[["ServerConnection"], None],
    ) -> None:
        context = Context(OwnClient.at(), ctx.options)
        context.server = self._server = connection.Server(address=(address.host, address.port))
        super().__init__(context)
        self.layer = root = _Root(context, self)
        stack = tunnel.LayerStack()
        if proxy is not None:
            context.server.via = (proxy.scheme, (proxy.address.host, proxy.address.port))
            stack /= HttpUpstreamProxy.make(context, tunnelled)
        if tls_name is not None:
            context.server.sni, context.server.alpn_offers = tls_name, (b"http/1.1",)
            stack /= tls.ServerTLSLayer(context)
        stack /= _Opener(context)
        root.child = stack[0]
        self.idle_since = 0.0
        self._name = printable(name)
        self._proxy = proxy
        self._on_idle = on_idle
        self._closed = False
        self._ready: asyncio.Future[None] | None = None  # for the connection, and then for each response
        self._response: http.Response | None = None
        self._body: Pipe | None = None

    @property
    def usable(self) -> bool:
        return not self._closed and self._server.connected

    async def open(self) -> None:
        await self._until_ready(events.Start())

    async def exchange(self, request: http.Request) -> tuple[http.Response, Pipe]:
        """Returns at the head; or at the end, for a small body of a declared length."""
        self._response, self._body = None, (body := Pipe(on_abandon=self.close))
        content = request.raw_content
        batch: list[core.HttpEvent] = [core.RequestHeaders(_STREAM_ID, request, not content)]
        batch += [core.RequestData(_STREAM_ID, content)] if content else []
        await self._until_ready(_Batch([*batch, core.RequestEndOfMessage(_STREAM_ID)]))
        assert self._response is not None
        return self._response, body

    async def write(self, data: bytes) -> None:
        """After a 101."""
        await self.server_event(_Batch([core.RequestData(_STREAM_ID, data)]))
        await server.ConnectionHandler.drain_writers(self)

    def close(self) -> None:
        self._closed = True
        for transport in list(self.transports.values()):
            if transport.handler is not None:
                transport.handler.cancel("closed by the guard")

    async def _until_ready(self, event: events.Event) -> None:
        self._ready = ready = asyncio.get_running_loop().create_future()
        try:
            await self.server_event(event)
            await ready
        except BaseException:
            self.close()
            raise

    def _settle(self, failure: Exception | None = None) -> None:
        if self._ready is not None and not self._ready.done():
            self._ready.set_exception(failure) if failure else self._ready.set_result(None)

    def opened(self, error: str | None) -> None:
        self._settle(NotDelivered(f"cannot reach {self._name}: {printable(error)}") if error else None)

    def fail(self, problem: str) -> None:
        failure = CutShort(f"{self._name} failed: {problem}")
        self._settle(failure)
        if self._body is not None:
            self._body.end(failure)
        self.close()

    def received(self, event: core.HttpEvent) -> None:
        body, response = self._body, self._response
        if body is None:
            return
        if isinstance(event, core.ResponseData):
            body.feed(event.data)
        elif isinstance(event, core.ResponseHeaders):
            validate_headers(event.response)
            self._response = event.response
            if not (event.end_stream or _is_small(event.response)):
                self._settle()
        elif isinstance(event, core.ResponseProtocolError):
            closed = "closed" in event.message or "disconnected" in event.message
            self.fail(
                "it closed the connection before its answer was complete"
                if closed
                else "its answer is not valid HTTP"
            )
        elif isinstance(event, core.ResponseEndOfMessage) and response is not None:
            self._ended(response, body)

    def _ended(self, response: http.Response, body: Pipe) -> None:
        switched = response.status_code == 101
        is_only_the_head = switched and self._ready is not None and not self._ready.done()
        self._settle()
        if is_only_the_head:
            return
        body.end()
        self._body, self.idle_since = None, time.monotonic()
        if switched:
            self.close()
        else:
            asyncio.get_running_loop().call_soon(self._on_idle, self)  # after `exchange` has returned

    async def handle_hook(self, hook: commands.StartHook) -> None:
        if isinstance(hook, HttpConnectUpstreamHook):
            # Not shown to other addons: they would save the credentials with the flow.
            hook.flow.request.headers.fields += self._proxy.credentials if self._proxy else ()
        else:
            await ctx.master.addons.handle_lifecycle(hook)

    async def drain_writers(self) -> None:
        """mitmproxy awaits this after each read, so waiting here is what holds the server back."""
        if self._body is not None:
            await self._body.room()

    async def open_connection(self, command: commands.OpenConnection) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await super().open_connection(command)
        if self._closed:
            for transport in self.transports.values():
                if transport.writer is not None:
                    transport.writer.close()


def _is_small(response: http.Response) -> bool:
    length = response.headers.get("content-length", "")
    streams = "event-stream" in response.headers.get("content-type", "")
    return length.isdecimal() and int(length) <= WHOLE_BODY_BYTES and not streams
