"""Keep a client waiting while a person decides on its call."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from npamp_guard.core.errors import CutShort, Refused
from npamp_guard.core.messages import Request, Response, header
from npamp_guard.core.streams import Pipe, as_stream, read_up_to, start_now
from npamp_guard.engine.relay import as_failure, is_event_stream
from npamp_guard.formats import codings, sse
from npamp_guard.protocols.reading import ParsedRequest

TICK_SECONDS = 2.0  # under httpx's default read timeout of 5 s
COMMENT = b": npamp-guard is waiting for an approval\n\n"

_HEADERS = ((b"content-type", sse.MEDIA_TYPE.encode()), (b"cache-control", b"no-cache"))


@contextlib.contextmanager
def ticking(tick: Callable[[], object]) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def again() -> None:
        nonlocal timer
        tick()
        timer = loop.call_later(TICK_SECONDS, again)

    timer = loop.call_later(TICK_SECONDS, again)
    try:
        yield
    finally:
        timer.cancel()


def can_wait_on_a_stream(request: Request, reading: ParsedRequest) -> bool:
    """Whether the client takes an event stream as the answer, and bad news as an event on it."""
    document: Any = reading.document
    if reading.rpc_method == "initialize" or reading.errors.interruption("") is None:
        return False  # the answer to `initialize` has the session id in its head
    streams = isinstance(document, dict) and document.get("stream") is True
    return streams or sse.MEDIA_TYPE in header(request.headers, b"accept")


async def answer_in_time(
    answer: asyncio.Task[Response], reading: ParsedRequest, limit: int, *, streams: bool
) -> Response:
    """The answer itself; or, if it is slow and the client `streams`, comments that the answer will end."""
    try:
        await asyncio.wait([answer], timeout=TICK_SECONDS if streams else None)
    except asyncio.CancelledError:
        _give_up(answer)
        raise
    if answer.done():
        if answer.cancelled():
            raise CutShort("the call was cancelled")
        return answer.result()
    pipe = Pipe(on_abandon=lambda: pump.cancel())
    pump: asyncio.Task[None] = start_now(_stream_answer(answer, pipe, reading, limit))
    return Response(200, _HEADERS, pipe)


def _give_up(answer: asyncio.Task[Response]) -> None:
    if not answer.cancel() and not answer.cancelled() and answer.exception() is None:
        answer.result().close()


async def _stream_answer(
    answer: asyncio.Task[Response], pipe: Pipe, reading: ParsedRequest, limit: int
) -> None:
    try:
        pipe.feed(COMMENT)
        with ticking(lambda: pipe.feed(COMMENT)):
            response = await answer
        if response.status == 200 and is_event_stream(response):
            await _copy_events(response, pipe, limit)
        elif response.status == 200 and reading.rpc_method is not None:
            body = await read_up_to(response.body, limit) or b""
            pipe.feed(sse.encode(codings.decode(response.headers, body, limit), b"message"))
        else:
            raise CutShort(f"the call was approved, but the server answered with status {response.status}")
        pipe.end()
    except Exception as error:
        problem = error.verdict if isinstance(error, Refused) else as_failure(error, limit)
        pipe.feed(b"\n\n" + (reading.errors.interruption(problem.explanation) or b""))
        pipe.end()
    finally:
        pipe.end(CutShort("the call was cancelled"))
        _give_up(answer)


async def _copy_events(response: Response, pipe: Pipe, limit: int) -> None:
    body, decoder = as_stream(response.body), codings.decoder_for(response.headers, limit)
    while chunk := await body.read():
        pipe.feed(chunk if decoder is None else decoder.feed(chunk))
        await pipe.room()
