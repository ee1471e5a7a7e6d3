"""The app's side of mitmproxy: layers that speak only HTTP, and whose only server is the guard.

A hook that raises is skipped and its request forwarded, so the guard does not enforce from hooks. It takes
the place of the server connection instead: a request that mitmproxy "forwards" arrives as a `ClientExchange`.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, cast

from mitmproxy import connection, ctx, http
from mitmproxy.net.tls import starts_like_tls_record
from mitmproxy.proxy import commands, events, layer, layers, server
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layers import http as core
from mitmproxy.proxy.layers import modes

from npamp_guard.core.memory import Pool
from npamp_guard.core.streams import HIGH_WATER_BYTES, Pipe, start_now
from npamp_guard.net.limits import MAX_HEAD_BYTES
from npamp_guard.proxy.client_stream import Commands, GuardStream
from npamp_guard.proxy.pacing import PausableH2Connection, PausableReader
from npamp_guard.settings.model import Limits
from npamp_guard.settings.values import Address

type Serve = Callable[["ClientExchange"], Coroutine[Any, Any, None]]


@dataclass
class _Injected(events.Event):
    target: "_GuardHttpLayer"
    batch: list[core.HttpEvent]


class ClientLink:
    """One connection from an app."""

    def __init__(self, client: connection.Client, limits: Limits, memory: Pool, serve: Serve) -> None:
        self.limits = limits
        self.memory = memory
        self.serve = serve
        self.handler: server.ConnectionHandler = ctx.master.addons.get("proxyserver").connections[client.id]
        socket: Any = self.handler.transports[client]
        self.writer: Any = socket.writer
        self.reader = socket.reader = PausableReader(socket.reader)
        self.listener = Address(*self.writer.get_extra_info("sockname")[:2])
        self.exchanges: set[ClientExchange] = set()
        self.user: str | None = None  # proved by CONNECT, for the requests inside it
        self._http: _GuardHttpLayer | None = None  # the innermost; none while a tunnel or TLS is being set up
        self._waiting_for: object = None
        self._waiting_since = time.monotonic()

    def choose_layer(self, choice: layer.NextLayer) -> None:
        """Only ever TLS or guarded HTTP, to which other bytes are a bad request."""
        context, data = choice.context, choice.data_client()
        top, self._http = context.layers[-1], None
        if len(data) < 3:
            return  # asked again when more has come
        if isinstance(top, modes.ReverseProxy):
            context.server.tls = getattr(context.client.proxy_mode, "scheme", "") == "https"
        if starts_like_tls_record(data):
            context.server.tls |= not isinstance(top, modes.HttpProxy | modes.ReverseProxy)
            choice.layer = layers.ClientTLSLayer(context)
        else:
            tunnelled = any(isinstance(outer, core.HttpStream) for outer in context.layers)
            explicit = isinstance(context.layers[0], modes.HttpProxy) and not tunnelled
            mode = core.HTTPMode.regular if explicit else core.HTTPMode.transparent
            choice.layer = self._http = _GuardHttpLayer(context, mode, self)

    def sweep(self) -> None:
        """Keep mitmproxy's idle timer off a quiet call, and drop a client that is too slow with a request."""
        is_held_back = self._http is not None and self._http.waits_for_memory()
        if self.exchanges or is_held_back:
            self.handler.timeout_watchdog.register_activity()
        waiting_for = "a protocol" if self._http is None else next(self._http.unfinished_requests(), None)
        if waiting_for is None or is_held_back or waiting_for != self._waiting_for:
            self._waiting_for, self._waiting_since = waiting_for, time.monotonic()
        elif time.monotonic() - self._waiting_since > self.limits.request_seconds:
            self.abort()

    def abort(self) -> None:
        self.reader.resume()
        transport = getattr(self.writer, "transport", None)
        transport.abort() if transport is not None else self.writer.close()

    def disconnected(self) -> None:
        for exchange in list(self.exchanges):
            exchange.cancel()
        for stream in self._http.guard_streams() if self._http is not None else ():
            stream.close()


class ClientExchange:
    """One request from the app, and the way to answer it."""

    def __init__(self, http_layer: "_GuardHttpLayer", stream_id: int) -> None:
        self.link = http_layer.link
        stream = cast(GuardStream, http_layer.streams[stream_id])
        self.flow = stream.flow
        self.upload = stream.upload  # None for a body that is declared to be small
        self._layer = http_layer
        self._id = stream_id
        self._chunks: list[bytes] = []
        self._upgraded: Pipe | None = None
        self._task: asyncio.Task[None] | None = None
        self.link.exchanges.add(self)

    def take_body(self) -> bytes:
        body, self._chunks = b"".join(self._chunks), []
        return body

    def upgrade(self) -> Pipe:
        """What the client sends after a 101."""
        reader = self.link.reader
        self._upgraded = Pipe(on_read=lambda _: reader.resume(), on_abandon=reader.resume)
        return self._upgraded

    async def respond(self, response: http.Response, body: bytes | None) -> None:
        """With no `body`, it follows through `write` and `end`."""
        response.stream = body is None
        batch: list[core.HttpEvent] = [core.ResponseHeaders(self._id, response, body == b"")]
        if body:
            batch.append(core.ResponseData(self._id, body))
        if body is not None:
            batch.append(core.ResponseEndOfMessage(self._id))
        await self._inject(*batch)

    async def write(self, data: bytes) -> None:
        """Waits for the client to take it. Raises `TimeoutError` if the client has stopped reading."""
        await self._inject(core.ResponseData(self._id, data))
        transport = getattr(self.link.writer, "transport", None)
        if self._layer.is_behind(self._id) or transport is None or transport.get_write_buffer_size():
            async with asyncio.timeout(self.link.limits.stalled_seconds):
                await self.link.handler.drain_writers()
                await self._layer.caught_up(self._id)

    async def end(self) -> None:
        await self._inject(core.ResponseEndOfMessage(self._id))

    async def break_off(self, reason: str) -> None:
        """End the response so that the client cannot take it for complete."""
        await self._inject(core.ResponseProtocolError(self._id, reason, core.ErrorCode.GENERIC_SERVER_ERROR))

    def cancel(self) -> None:
        if self._task is None:
            self._release()
        else:
            self._task.cancel()

    def received(self, data: bytes) -> None:
        if self._upgraded is None:
            self._chunks.append(data)
            return
        self._upgraded.feed(data)
        if self._upgraded.buffered > HIGH_WATER_BYTES and not self._upgraded.ended:
            self.link.reader.pause()

    def begin(self) -> None:
        if self._task is None:
            self._task = start_now(self._serve())

    async def _serve(self) -> None:
        try:
            await self.link.serve(self)
        finally:
            self._release()

    def _release(self) -> None:
        if self.upload is not None:
            self.upload.close()
        if self._upgraded is not None:
            self._upgraded.close()
        self.link.exchanges.discard(self)
        self._layer.guard.exchanges.pop(self._id, None)

    async def _inject(self, *batch: core.HttpEvent) -> None:
        await self.link.handler.server_event(_Injected(self._layer, list(batch)))


class _GuardAsServer(core.HttpConnection):
    """What mitmproxy takes for the server's connection. It resolves no name and opens no socket."""

    def __init__(self, http_layer: "_GuardHttpLayer") -> None:
        super().__init__(http_layer.context.fork(), connection.Server(address=None))
        self._layer = http_layer
        self.exchanges: dict[int, ClientExchange] = {}

    def _handle_event(self, event: events.Event) -> Commands:
        if isinstance(event, _Injected):
            yield from map(core.ReceiveHttp, event.batch)
        elif isinstance(event, core.RequestHeaders):
            self.exchanges[event.stream_id] = ClientExchange(self._layer, event.stream_id)
        elif isinstance(event, core.HttpEvent) and (exchange := self.exchanges.get(event.stream_id)):
            if isinstance(event, core.RequestData):
                exchange.received(event.data)
            elif isinstance(event, core.RequestEndOfMessage):
                exchange.begin()
            elif isinstance(event, core.RequestProtocolError):
                exchange.cancel()


class _GuardHttpLayer(core.HttpLayer):
    def __init__(self, context: Context, mode: core.HTTPMode, link: ClientLink) -> None:
        super().__init__(context, mode)
        self.link = link
        self.body_bytes: int = link.limits.body_bytes
        self.memory, self.reader = link.memory, link.reader
        self.h2: PausableH2Connection | None = None
        if context.client.alpn == b"h2":
            http2 = self.connections[context.client] = core.Http2Server(context.fork())
            http2.h2_conn = self.h2 = PausableH2Connection(http2.h2_conf)
        self.guard = _GuardAsServer(self)
        self.connections[self.guard.conn] = self.guard
        self._writers: dict[int, asyncio.Event] = {}

    def get_connection(self, event: core.GetHttpConnection, *, reuse: bool = True) -> Commands:
        granted = core.GetHttpConnectionCompleted(event, (self.guard.conn, None))
        yield from self.event_to_child(self.command_sources.pop(event), granted)

    def make_stream(self, stream_id: int) -> Commands:
        self.streams[stream_id] = GuardStream(self.context.fork(), stream_id, self)
        yield from self.event_to_child(self.streams[stream_id], events.Start())

    def inject_soon(self, event: core.HttpEvent) -> None:
        start_now(self.link.handler.server_event(_Injected(self, [event])))

    def guard_streams(self) -> list[GuardStream]:
        return cast(list[GuardStream], list(self.streams.values()))

    def waits_for_memory(self) -> bool:
        return any(stream.upload and stream.upload.waiting for stream in self.guard_streams())

    def unfinished_requests(self) -> Iterator[int]:
        """The ids of those whose head or body is still arriving."""
        client = self.connections.get(self.context.client)
        if isinstance(client, core.Http1Server):
            if (client.buf or client.request is not None) and not client.request_done:
                yield client.stream_id
        else:
            yield from (
                key for key, stream in self.streams.items() if stream.flow.request.timestamp_end is None
            )

    def is_behind(self, stream_id: int) -> bool:
        """Whether data waits on a hook or on HTTP/2's window, which the socket's buffer cannot show."""
        stream = self.streams.get(stream_id)
        is_buffered = self.h2 is not None and bool(self.h2.stream_buffers.get(stream_id))
        return is_buffered or (stream is not None and bool(stream._paused))

    async def caught_up(self, stream_id: int) -> None:
        if self.is_behind(stream_id):
            self._writers[stream_id] = asyncio.Event()
            try:
                await self._writers[stream_id].wait()
            finally:
                del self._writers[stream_id]

    def _handle_event(self, event: events.Event) -> Commands:
        if not isinstance(event, _Injected):
            yield from super()._handle_event(event)
        elif event.target is self:
            yield from self.event_to_child(self.guard, event)
        else:
            stack = event.target.context.layers
            yield from self.event_to_child(stack[stack.index(self) + 1], event)
        if isinstance(event, events.DataReceived):
            client = self.connections[self.context.client]
            if isinstance(client, core.Http1Server) and len(client.buf) > MAX_HEAD_BYTES:
                yield commands.CloseConnection(self.context.client)
        for stream_id, writer in self._writers.items():
            if not self.is_behind(stream_id):
                writer.set()
