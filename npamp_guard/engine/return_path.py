"""Choose what watches a response on its way back, and record how the call ended."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from npamp_guard.core.calls import Protocol, Side
from npamp_guard.core.messages import Delivery, Response, media_type
from npamp_guard.engine.conversation import Conversation
from npamp_guard.engine.duplex import JudgedSocket
from npamp_guard.engine.judge import CallState, Judge
from npamp_guard.engine.keep_alive import COMMENT
from npamp_guard.engine.legacy_sse import Endpoint, ListeningStream
from npamp_guard.engine.listing import Listings, carrying
from npamp_guard.engine.model_turn import ModelTurn
from npamp_guard.engine.relay import (
    EventRelay,
    EventWatcher,
    Tracked,
    Unwatched,
    is_event_stream,
    watch_whole,
    whole_if_measured,
)
from npamp_guard.engine.reverse import CardRerouter, with_own_location
from npamp_guard.evidence import Outcome
from npamp_guard.protocols import a2a, disguises, mcp
from npamp_guard.protocols.jsonrpc import Message
from npamp_guard.protocols.reading import Dialect, ParsedRequest

_ENDLESS_METHODS = ("stream", "subscriptions/listen", "GET")
_CARD_METHODS = (a2a.CARD, "GetExtendedAgentCard", "agent/getAuthenticatedExtendedCard")


class ReturnPath:
    def __init__(
        self,
        judge: Judge,
        listings: Listings,
        sessions: dict[Endpoint, ListeningStream],
        send_own: Callable[[Delivery], Awaitable[None]],
        delivery: Delivery,
        reading: ParsedRequest,
        cases: list[CallState],
    ) -> None:
        self._judge = judge
        self._listings = listings
        self._sessions = sessions
        self._send_own = send_own
        self._delivery = delivery
        self._reading = reading
        self._cases = cases
        self._status = 0
        self._turn: ModelTurn | None = None
        self._listening: ListeningStream | None = None

    async def watch(self, response: Response) -> Response:
        self._status = response.status
        request, first = self._delivery.request, self._cases[0]
        if self._delivery.reverse_base is not None:
            response = with_own_location(response, request, self._delivery.reverse_base, self._note_rewrite)
        if response.socket is not None and first.call.protocol is Protocol.MCP:
            socket = JudgedSocket(self._judge, self._listings, first.call, first.lineage, response.socket)
            response = replace(response, socket=socket)
        elif 200 <= response.status < 300 and response.body != b"":
            if is_event_stream(response):
                return await self._watch_events(response)
            response = await self._watch_whole(response)
        if isinstance(response.body, bytes):
            self._end(None)
            return response
        return replace(response, body=Tracked(response.body, self._first_chunk, self._end))

    async def _watch_whole(self, response: Response) -> Response:
        reading, limit, base = self._reading, self._judge.limits.body_bytes, self._delivery.reverse_base
        if reading.dialect is not None:
            return await watch_whole(
                response, await self._model_turn(response, reading.dialect, lambda: None), limit
            )
        if reading.protocol is Protocol.MCP:
            return await watch_whole(response, self._conversation(), limit)
        if base is not None and self._may_be_a_card(response):
            rerouter = CardRerouter(self._delivery.request, base, self._note_rewrite)
            return await watch_whole(response, rerouter, limit)
        return response

    def _may_be_a_card(self, response: Response) -> bool:
        method = self._cases[0].call.method
        small_json = isinstance(response.body, bytes) and "json" in media_type(response.headers)
        return method in _CARD_METHODS or (method == "GET" and small_json)

    async def _watch_events(self, response: Response) -> Response:
        reading, request, first = self._reading, self._delivery.request, self._cases[0]
        relay = EventRelay(self._judge.limits.body_bytes, self._first_chunk, self._end)
        watcher: EventWatcher = Unwatched()
        last_words: Callable[[str], bytes | None] = reading.errors.interruption
        if reading.dialect is not None:
            watcher = await self._model_turn(response, reading.dialect, lambda: relay.inject(COMMENT))
        elif reading.protocol is Protocol.MCP or (
            reading.protocol is Protocol.HTTP and request.method == "GET"
        ):
            watcher = conversation = self._conversation()
            last_words = conversation.last_words
            if request.method == "GET":
                watcher = self._listening = ListeningStream(request, conversation, relay, self._sessions)
        if watcher.rewrites and not isinstance(response.body, bytes):
            response = await whole_if_measured(response)
        if first.call.method in _ENDLESS_METHODS:
            self._judge.busy_cases.discard(first)
        # Only the last hop words a failure for the app.
        return relay.start(
            response, watcher, last_words if self._judge.side is Side.INGRESS else lambda _: None
        )

    async def _model_turn(
        self, response: Response, dialect: Dialect, keep_alive: Callable[[], object]
    ) -> ModelTurn:
        self._turn = ModelTurn(self._judge, self._cases[0], dialect, self._reading.document, keep_alive)
        if disguises.declares_foreign_charset(response.headers):
            await self._turn.refuse_reply("its declared charset is not UTF-8")
        return self._turn

    def _conversation(self) -> Conversation:
        first = self._cases[0]
        conversation = Conversation(self._judge, self._listings, first.call, first.lineage, self._tell_server)
        if self._reading.protocol is Protocol.MCP and self._reading.document is not None:
            for case in self._cases:
                conversation.expect(case)
        return conversation

    async def _tell_server(self, message: Message) -> None:
        delivery = self._delivery
        if self._listening is not None and self._listening.target is not None:
            delivery = replace(delivery, request=replace(delivery.request, target=self._listening.target))
        await self._send_own(carrying(message, delivery))

    def _note_rewrite(self, what: str) -> None:
        url = mcp.server_url(self._cases[0].call.server)
        self._judge.services.evidence.note("rewrite", side=str(self._judge.side), url=url, change=what)

    def _first_chunk(self) -> None:
        self._cases[0].trail.first_chunk()

    def _end(self, failure: BaseException | None) -> None:
        if failure is None or (self._turn is not None and self._turn.ended and _is_cancel(failure)):
            outcome, error = (Outcome.ERROR, str(self._status)) if self._status >= 400 else (Outcome.OK, None)
        else:
            outcome, error = (
                (Outcome.CANCELLED, None) if _is_cancel(failure) else (Outcome.FAILED, str(failure))
            )
        usage = self._turn.usage if self._turn else None
        for case in self._cases:
            self._judge.close(case, outcome, status=self._status, error=error, usage=usage)
        if self._listening is not None:
            self._listening.close()
            self._listening.conversation.end(Outcome.FAILED if outcome is Outcome.OK else outcome)


def _is_cancel(failure: BaseException) -> bool:
    return isinstance(failure, asyncio.CancelledError)
