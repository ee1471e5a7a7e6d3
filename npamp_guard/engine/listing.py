"""Ask a server for its tools when the app has not, so that a call is not refused for that alone."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from npamp_guard.core.calls import Effect, Protocol
from npamp_guard.core.errors import Refused, SocketClosed, TransportFailure
from npamp_guard.core.messages import Delivery, Hop, Response, header, media_type
from npamp_guard.core.streams import as_stream, read_up_to, start_now
from npamp_guard.core.text import printable
from npamp_guard.formats import codings, sse, strict_json
from npamp_guard.protocols import mcp
from npamp_guard.protocols.jsonrpc import Message

log = logging.getLogger(__name__)

LISTING_SECONDS = 10  # for all pages
MAX_PAGES = 100
FRESH_SECONDS = 300  # before the guard will list the same server for the same caller again
RETRY_SECONDS = 2  # the same, after a failure
MAX_REMEMBERED = 4096
REFERRED = "guard.referred"  # the rule of a call that is answered with `NotListed.answer`

type Ask = Callable[[Message], Awaitable[Any]]

_CREDENTIALS = (b"authorization", b"cookie", b"x-api-key", b"api-key", b"mcp-session-id")
_REDIRECTS = (301, 302, 307, 308)
_MAX_CHALLENGE_BYTES = 64 << 10


class NotListed(ValueError):
    """`answer` is what the server says to any request like this one: sign in, go elsewhere, start again."""

    def __init__(self, problem: str, answer: Response | None = None) -> None:
        super().__init__(problem)
        self.answer = answer


@dataclass(slots=True)
class _Listing:
    done: asyncio.Event
    expires: float
    failure: NotListed | None = None


class Listings:
    """The replies reach the catalogue as any others do: by passing through the pipeline."""

    def __init__(self) -> None:
        self._recent: dict[tuple[str, int], _Listing] = {}

    async def once(self, server: str, asker: int, like: Message, ask: Ask) -> NotListed | None:
        """Calls that arrive meanwhile wait for the same listing. Returns why it failed, if it did."""
        key = (server, asker)
        listing = self._recent.get(key)
        if listing is None or listing.expires < time.monotonic():
            if len(self._recent) >= MAX_REMEMBERED:
                del self._recent[next(iter(self._recent))]
            listing = self._recent[key] = _Listing(asyncio.Event(), time.monotonic() + FRESH_SECONDS)
            start_now(self._list(server, listing, like, ask))
        await listing.done.wait()
        return listing.failure

    def forget(self, server: str) -> None:
        self._recent = {key: listing for key, listing in self._recent.items() if key[0] != server}

    async def _list(self, server: str, listing: _Listing, like: Message, ask: Ask) -> None:
        try:
            async with asyncio.timeout(LISTING_SECONDS):
                await _ask_for_every_page(like, ask)
        except (
            TimeoutError,
            Refused,
            TransportFailure,
            SocketClosed,
            ValueError,
            codings.Undecodable,
        ) as error:
            listing.expires = time.monotonic() + RETRY_SECONDS
            problem = printable(str(error) or "it took too long")
            listing.failure = error if isinstance(error, NotListed) else NotListed(problem)
            level = logging.INFO if listing.failure.answer else logging.WARNING
            log.log(level, "Could not list the tools of %s: %s", printable(mcp.server_url(server)), problem)
        finally:
            listing.done.set()


async def _ask_for_every_page(like: Message, ask: Ask) -> None:
    cursor = None
    for _ in range(MAX_PAGES):
        reply = await ask(mcp.list_request(f"npamp-guard-{secrets.token_hex(8)}", cursor, like))
        result = reply.get("result") if isinstance(reply, dict) else None
        if not isinstance(result, dict):
            error = reply.get("error") if isinstance(reply, dict) else None
            message = error.get("message") if isinstance(error, dict) else None
            own = isinstance(message, str) and message.startswith("npamp-guard: ")  # the way there is down
            raise NotListed(printable(str(message)[13:]) if own else "tools/list was answered with an error")
        cursor = result.get("nextCursor")
        if not isinstance(cursor, str) or not cursor:
            return


def asker_of(delivery: Delivery) -> int:
    """Callers with other credentials may be shown other tools."""
    return hash((delivery.agent, *(header(delivery.request.headers, name) for name in _CREDENTIALS)))


def carrying(message: Message, like: Delivery) -> Delivery:
    """A POST of the guard's own, with the credentials and session of the request `like`."""
    request, body = like.request, strict_json.dumps(message)
    dropped = (b"content-", b"accept", b"mcp-name", b"mcp-param-", b"mcp-method", b"last-event-id")
    headers = [field for field in request.headers if not field[0].lower().startswith(dropped)]
    headers += [(b"accept", b"application/json, text/event-stream"), (b"content-type", b"application/json")]
    headers.append((b"content-length", b"%d" % len(body)))
    if "method" in message and header(request.headers, b"mcp-method"):
        headers.append((b"mcp-method", message["method"].encode()))
    return replace(
        like,
        request=replace(request, method="POST", headers=tuple(headers), body=body),
        protocol=Protocol.MCP,
        label=None if like.label is None else Effect.READ_ONLY,
    )


async def ask_over_http(pipeline: Hop, like: Delivery, limit: int, request: Message) -> Any:
    response = await pipeline(carrying(request, like))
    try:
        if response.status != 200:
            problem = f"tools/list was answered with status {response.status}"
            raise NotListed(problem, await _for_the_caller(like, response))
        if media_type(response.headers) == sse.MEDIA_TYPE:
            return await _reply_among_events(response, request["id"], limit)
        return strict_json.loads(
            codings.decode(response.headers, await read_up_to(response.body, limit) or b"", limit)
        )
    finally:
        response.close()


async def _for_the_caller(like: Delivery, response: Response) -> Response | None:
    """Told that its tool is unlisted, a client would never learn that it must sign in, or start again."""
    expired = response.status == 404 and header(like.request.headers, b"mcp-session-id")
    if not (
        expired or response.status in (401, *_REDIRECTS) or header(response.headers, b"www-authenticate")
    ):
        return None
    body = await read_up_to(response.body, _MAX_CHALLENGE_BYTES)
    return None if body is None else replace(response, body=body)


async def _reply_among_events(response: Response, request_id: str, limit: int) -> Any:
    body, splitter = as_stream(response.body), sse.Splitter(limit)
    decoder = codings.decoder_for(response.headers, limit)
    while True:
        chunk = await body.read()
        for event in splitter.feed(decoder.feed(chunk) if decoder else chunk) if chunk else splitter.finish():
            if (data := event.data) and request_id.encode() in data:
                message = strict_json.loads(data)
                if isinstance(message, dict) and message.get("id") == request_id:
                    return message
        if not chunk:
            raise ValueError("tools/list was not answered")
