"""One HTTP/1.1 connection to a server, with one exchange at a time. llhttp does the parsing."""

import asyncio
import os
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import httptools

from npamp_guard.core.errors import CutShort, NotDelivered
from npamp_guard.core.messages import Headers, header
from npamp_guard.core.streams import HIGH_WATER_BYTES, Pipe
from npamp_guard.core.text import printable
from npamp_guard.net.limits import MAX_HEAD_BYTES, WHOLE_BODY_BYTES
from npamp_guard.settings.values import Address


@dataclass(frozen=True, slots=True)
class CorporateProxy:
    scheme: str
    address: Address
    credentials: Headers


class Answer:
    """A response as it arrives. The methods are the parser's callbacks."""

    def __init__(self, body: Pipe, *, head_only: bool) -> None:
        self.body = body
        self.status = 0  # until the final head is whole
        self.headers: Headers = ()
        self.complete = self.reusable = False
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self._fields: list[tuple[bytes, bytes]] = []
        self._head_only = head_only
        self.parser = httptools.HttpResponseParser(self)
        self.parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)  # RFC 9112 §2.2

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("a second response to one request")
        self._fields = []

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        status = self.parser.get_status_code()
        if status >= 200 or status == 101:
            self.headers = tuple(self._fields)
            if header(self.headers, b"transfer-encoding").lower() not in ("", "chunked"):
                raise ValueError("a transfer coding that would hide the body")
            self.status, self.reusable = status, self.parser.should_keep_alive()
            self.complete = self._head_only and status != 101

    def on_message_complete(self) -> None:
        self.complete = self.status >= 200

    @property
    def ends_with_the_connection(self) -> bool:
        framed = header(self.headers, b"content-length") or header(self.headers, b"transfer-encoding")
        return bool(self.status) and not framed

    @property
    def is_worth_waiting_for(self) -> bool:
        length = header(self.headers, b"content-length")
        streams = "event-stream" in header(self.headers, b"content-type")
        return length.isdecimal() and int(length) <= WHOLE_BODY_BYTES and not streams


class ServerConnection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, name: str, on_idle: Callable[["ServerConnection"], None]) -> None:
        self.idle_since = 0.0
        self._name = printable(name)
        self._on_idle = on_idle
        self._answer: Answer | None = None
        self._ready: asyncio.Future[None] | None = None
        self._unexplained = 0  # octets since the last one of a body
        self._paused = self._switched = False
        self._writable = asyncio.Event()
        self._writable.set()

    @property
    def usable(self) -> bool:
        return not self._transport.is_closing()

    async def open(
        self, address: Address, tls_name: str | None, trust: ssl.SSLContext, proxy: CorporateProxy | None
    ) -> None:
        """To `address`, or with a `proxy`, through a tunnel to it. Raises `NotDelivered`."""
        loop, first = asyncio.get_running_loop(), proxy.address if proxy else address
        try:
            await loop.create_connection(lambda: self, first.host, first.port)
            try:
                if proxy is not None and proxy.scheme == "https":
                    await self._secure(first.host, trust)
                if proxy is not None and proxy.address != address:
                    await self._tunnel(address, proxy.credentials)
                if tls_name is not None:
                    await self._secure(tls_name, trust)
            except BaseException:
                self.close()
                raise
        except (OSError, UnicodeError, CutShort) as error:
            raise NotDelivered(f"cannot reach {self._name}: {printable(_wording(error))}") from None

    async def _secure(self, name: str, trust: ssl.SSLContext) -> None:
        secured = await asyncio.get_running_loop().start_tls(
            self._transport, self, trust, server_hostname=name
        )
        self._transport = cast(asyncio.Transport, secured)

    async def _tunnel(self, address: Address, credentials: Headers) -> None:
        answer = await self.exchange(
            "CONNECT", str(address), ((b"Host", str(address).encode()), *credentials)
        )
        if answer.status // 100 != 2:
            raise ConnectionError(f"the proxy answered CONNECT with {answer.status}")

    async def exchange(self, method: str, target: str, headers: Headers, body: bytes = b"") -> Answer:
        """Returns at the head; or at the end, for a small body of a declared length."""
        pipe = Pipe(on_read=self._resume, on_abandon=self.close)
        self._answer = answer = Answer(pipe, head_only=method in ("HEAD", "CONNECT"))
        self._ready = asyncio.get_running_loop().create_future()
        fields = b"".join([b"%b: %b\r\n" % field for field in headers])
        try:
            if not self.usable:
                raise NotDelivered(f"{self._name} closed the connection before the request was sent")
            self._transport.write(
                b"%b HTTP/1.1\r\n%b\r\n%b" % (f"{method} {target}".encode("latin-1"), fields, body)
            )
            await self._ready
        except BaseException:
            self.close()
            raise
        if answer.complete and method != "CONNECT":
            self._retire(answer)
        self._ready = None
        return answer

    async def write(self, data: bytes) -> None:
        """After a 101."""
        if self.usable:
            self._transport.write(data)
            await self._writable.wait()

    def close(self) -> None:
        # What a WebSocket has still to say, such as its closing frame, is sent first.
        self._transport.close() if self._switched else self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        answer = self._answer
        if answer is None:
            return self.close()  # it would be taken for the answer to the next request
        if self._switched:
            answer.body.feed(data)
        elif not self._parse(answer, data):
            return self._fail("its answer is not valid HTTP")
        if answer.complete:
            self._finish(answer)
        elif answer.body.buffered > HIGH_WATER_BYTES and not self._paused:
            self._paused = True
            self._transport.pause_reading()
        if self._ready is not None and answer.status and (answer.complete or not answer.is_worth_waiting_for):
            self._settle()
        return None

    def _parse(self, answer: Answer, data: bytes) -> bool:
        is_valid = True
        try:
            answer.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._switched = is_valid = answer.status == 101
            answer.pieces.append(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            is_valid, answer.reusable = answer.complete, False
        self._unexplained = 0 if answer.pieces or answer.complete else self._unexplained + len(data)
        answer.body.feed(b"".join(answer.pieces))
        answer.pieces.clear()
        return is_valid and self._unexplained <= MAX_HEAD_BYTES

    def connection_lost(self, error: Exception | None) -> None:
        self._writable.set()
        if (answer := self._answer) is None:
            return
        if error is None and (self._switched or answer.ends_with_the_connection):
            answer.complete, answer.reusable = True, False
            self._finish(answer)
            self._settle()
        else:
            self._fail("it closed the connection before its answer was complete")

    def _finish(self, answer: Answer) -> None:
        self._answer = None
        answer.body.end()
        self._resume()
        if self._ready is None:  # or `exchange` does this, once it has woken
            self._retire(answer)

    def _retire(self, answer: Answer) -> None:
        self.idle_since = time.monotonic()
        if answer.reusable and self.usable and not self._transport.get_write_buffer_size():
            self._on_idle(self)
        else:
            self.close()

    def _resume(self, _: int = 0) -> None:
        if self._paused and self.usable:
            self._paused = False
            self._transport.resume_reading()

    def _settle(self, failure: Exception | None = None) -> None:
        if self._ready is not None and not self._ready.done():
            self._ready.set_exception(failure) if failure else self._ready.set_result(None)

    def _fail(self, problem: str) -> None:
        failure = CutShort(f"{self._name} failed: {problem}")
        self._settle(failure)
        if self._answer is not None:
            self._answer.body.end(failure)
        self._answer = None
        self.close()


def _wording(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}); a private CA goes in `outbound.ca`"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return str(error) or "it closed the connection"
