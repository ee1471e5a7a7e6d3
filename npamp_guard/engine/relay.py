"""A response on its way back: decoded, split into events, shown to a watcher, and never cut in silence."""

import asyncio
import logging
import typing
from collections.abc import Callable
from dataclasses import replace

from npamp_guard.core.errors import CutShort, Refused, TransportFailure
from npamp_guard.core.messages import Headers, Response, Stream, header, media_type, without
from npamp_guard.core.streams import HIGH_WATER_BYTES, Pipe, as_stream, read_up_to, start_now
from npamp_guard.formats import codings, sse
from npamp_guard.formats.strict_json import Ambiguous
from npamp_guard.protocols import oversize

log = logging.getLogger(__name__)


class WholeWatcher(typing.Protocol):
    async def whole(self, body: bytes) -> bytes:
        """What the app may have; the same object when nothing changes."""


class EventWatcher(typing.Protocol):
    """Each method returns what the app may have."""

    rewrites: bool  # expects to change the stream, which must therefore go on decoded and with no length

    async def event(self, event: sse.Event) -> bytes: ...

    async def finish(self) -> bytes: ...


class Unwatched:
    """Passes every event. Cutting a stream into events still lets a failure be told in an event."""

    rewrites = False

    async def event(self, event: sse.Event) -> bytes:
        return event.raw

    async def finish(self) -> bytes:
        return b""


type Ending = Callable[[BaseException | None], None]  # told once: None, a failure, or CancelledError


def is_event_stream(response: Response) -> bool:
    return media_type(response.headers) == sse.MEDIA_TYPE


def as_failure(error: Exception, limit: int) -> TransportFailure:
    if isinstance(error, TransportFailure):
        return error
    if isinstance(error, codings.TooLarge | sse.EventTooLarge):
        size = oversize.size_text(limit)
        return CutShort(f"the reply is larger than the limit of {size}; raise `limits.body_bytes`")
    if isinstance(error, codings.Undecodable | Ambiguous):
        return CutShort(f"the reply is withheld because it cannot be judged: {error}")
    if isinstance(error, Refused):
        return CutShort(error.verdict.explanation)
    log.error("A reply is withheld because judging it failed", exc_info=error)
    return CutShort("the reply is withheld because the guard failed while judging it")


def with_body(headers: Headers, body: bytes) -> Headers:
    """The headers for `body`, which replaces the one that they came with."""
    stale = (b"content-length", b"content-encoding", b"content-md5", b"content-digest", b"etag")
    return (*without(headers, *stale), (b"content-length", b"%d" % len(body)))


async def watch_whole(response: Response, watcher: WholeWatcher, limit: int) -> Response:
    raw = await read_up_to(response.body, limit)
    if raw is None:
        raise codings.TooLarge
    body = codings.decode(response.headers, raw, limit)
    released = await watcher.whole(body)
    if released is body:
        return response if raw is response.body else replace(response, body=raw)
    return Response(response.status, with_body(response.headers, released), released)


async def whole_if_measured(response: Response) -> Response:
    """A server that declares a short length has all the body already. Read whole, it keeps its length."""
    length = header(response.headers, b"content-length")
    if not length.isdecimal() or int(length) > HIGH_WATER_BYTES:
        return response
    return replace(response, body=await read_up_to(response.body, int(length)) or b"")


class Tracked:
    """A body that needs no reading; only its end is of interest."""

    def __init__(self, source: Stream, on_first: Callable[[], None], on_end: Ending) -> None:
        self._source = source
        self._on_first = on_first
        self._on_end = on_end

    async def read(self) -> bytes:
        try:
            chunk = await self._source.read()
        except Exception as error:
            self._on_end(error)
            raise
        if chunk:
            self._on_first()
        else:
            self._on_end(None)
        return chunk

    def close(self) -> None:
        self._source.close()
        self._on_end(asyncio.CancelledError())


class EventRelay:
    """Reads ahead of the client in a task of its own, so that events flow on while a call is being judged."""

    def __init__(self, limit: int, on_first: Callable[[], None], on_end: Ending) -> None:
        self._limit = limit
        self._on_first = on_first
        self._on_end = on_end
        self._pipe = Pipe(on_abandon=self._abandon)
        self._verbatim = False
        self._pump: asyncio.Task[None] | None = None

    def start(
        self, response: Response, watcher: EventWatcher, last_words: Callable[[str], bytes | None]
    ) -> Response:
        headers, decoder = response.headers, codings.decoder_for(response.headers, self._limit)
        # A compressed or measured stream can be passed on or broken off, but not edited.
        self._verbatim = decoder is not None or bool(header(headers, b"content-length"))
        if self._verbatim and watcher.rewrites:
            self._verbatim, headers = False, without(headers, b"content-encoding", b"content-length")
        self._pump = start_now(self._run(as_stream(response.body), decoder, watcher, last_words))
        whole = self._pipe.whole()
        if whole is not None and whole == response.body:
            return response  # with the length that it came with
        return Response(response.status, headers, self._pipe if whole is None else whole)

    def inject(self, event: bytes) -> bool:
        """Put an event of the guard's own between the server's. False if this stream cannot take it."""
        if self._verbatim or self._pipe.ended or self._pipe.buffered > self._limit:
            return False
        self._pipe.feed(event)
        return True

    def _abandon(self) -> None:
        if self._pump is not None:
            self._pump.cancel()

    async def _run(
        self,
        source: Stream,
        decoder: codings.Decoder | None,
        watcher: EventWatcher,
        last_words: Callable[[str], bytes | None],
    ) -> None:
        try:
            await self._relay(source, decoder, watcher)
        except asyncio.CancelledError as cancelled:
            self._pipe.end(CutShort("the guard is stopping"))
            self._on_end(cancelled)
            raise
        except Exception as error:
            failure = as_failure(error, self._limit)
            try:
                if (last := last_words(failure.explanation)) and self.inject(last):
                    self._pipe.end()
            finally:
                self._pipe.end(failure)
                self._on_end(failure)
        else:
            self._pipe.end()
            self._on_end(None)
        finally:
            source.close()

    async def _relay(self, source: Stream, decoder: codings.Decoder | None, watcher: EventWatcher) -> None:
        splitter = sse.Splitter(self._limit)
        while chunk := await source.read():
            self._on_first()
            for event in splitter.feed(chunk if decoder is None else decoder.feed(chunk)):
                self._release(event.raw, await watcher.event(event))
            if self._verbatim:
                self._pipe.feed(chunk)
            await self._pipe.room()
        if decoder is not None:
            decoder.finish()
        # An unfinished last event is held until the watcher has accepted the stream's end.
        rest = splitter.finish()
        released = b"".join([await watcher.event(event) for event in rest]) + await watcher.finish()
        self._release(b"".join(event.raw for event in rest), released)

    def _release(self, received: bytes, released: bytes) -> None:
        if not self._verbatim:
            self._pipe.feed(released)
        elif released != received:
            raise CutShort(
                "the stream holds something that policy refuses, and is compressed or of fixed length"
            )
