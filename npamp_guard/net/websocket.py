"""WebSocket framing over a byte stream, for either end. No extension is agreed, so messages stay readable."""

from collections.abc import Awaitable, Callable

from wsproto import events
from wsproto.connection import Connection, ConnectionState, ConnectionType
from wsproto.frame_protocol import CloseReason

from npamp_guard.core.errors import SocketClosed, TransportFailure
from npamp_guard.core.messages import SocketMessage, Stream
from npamp_guard.core.streams import start_now

HANDSHAKE_FIELDS = (
    b"sec-websocket-key",
    b"sec-websocket-accept",
    b"sec-websocket-version",
    b"sec-websocket-extensions",
)
UPGRADE_FIELDS = ((b"Connection", b"Upgrade"), (b"Upgrade", b"websocket"))


class FramedSocket:
    def __init__(
        self,
        role: ConnectionType,
        incoming: Stream,
        write: Callable[[bytes], Awaitable[None]],
        limit: int,
    ) -> None:
        self._framing = Connection(role)
        self._incoming = incoming
        self._write = write
        self._limit = limit
        self._closing = False

    async def receive(self) -> SocketMessage:
        whole = bytearray()
        while True:
            for event in self._framing.events():
                if isinstance(event, events.CloseConnection):
                    raise SocketClosed(event.code, event.reason or "")
                if isinstance(event, events.Ping):
                    await self._send(event.response())
                elif isinstance(event, events.Message):
                    whole += event.data.encode() if isinstance(event.data, str) else event.data
                    if len(whole) > self._limit:
                        reason = f"npamp-guard: a message is over {self._limit} bytes (limits.body_bytes)"
                        self.close(CloseReason.MESSAGE_TOO_BIG, reason)
                        raise SocketClosed(CloseReason.MESSAGE_TOO_BIG, reason)
                    if event.message_finished:
                        return SocketMessage(whole.decode() if isinstance(event.data, str) else bytes(whole))
            try:
                data = await self._incoming.read()
            except TransportFailure:
                data = b""
            if not data or self._framing.state is ConnectionState.CLOSED:
                raise SocketClosed(CloseReason.ABNORMAL_CLOSURE)
            self._framing.receive_data(data)

    async def send(self, message: SocketMessage) -> None:
        data = message.data
        await self._send(events.TextMessage(data) if isinstance(data, str) else events.BytesMessage(data))

    def close(self, code: int = 1000, reason: str = "") -> None:
        start_now(self.closed(code, reason))

    async def closed(self, code: int, reason: str = "") -> None:
        """An abnormal closure is passed on as one: by hanging up with no close frame."""
        if self._closing:
            return
        self._closing = True
        try:
            can_say = self._framing.state in (ConnectionState.OPEN, ConnectionState.REMOTE_CLOSING)
            if can_say and code != CloseReason.ABNORMAL_CLOSURE:
                silent = code == CloseReason.NO_STATUS_RCVD
                frame = events.CloseConnection(
                    CloseReason.NO_STATUS_RCVD if silent else code, None if silent else reason
                )
                await self._write(self._framing.send(frame))
        except TimeoutError:
            pass
        finally:
            self._incoming.close()

    async def _send(self, event: events.Event) -> None:
        if self._closing or self._framing.state is not ConnectionState.OPEN:
            raise SocketClosed(CloseReason.ABNORMAL_CLOSURE)
        await self._write(self._framing.send(event))
