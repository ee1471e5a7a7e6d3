"""One side's way from a request to its response. Nothing reaches `Route.send` without a recorded allow."""

import asyncio
import logging
import typing
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from npamp_guard.core.calls import Call, Decision, Effect, EffectSource, Protocol, Side, Verdict, denial
from npamp_guard.core.errors import NotDelivered, Refused, TransportFailure
from npamp_guard.core.messages import Delivery, Request, Response, header, without
from npamp_guard.core.streams import start_now
from npamp_guard.engine import keep_alive
from npamp_guard.engine.judge import CallState, Judge, fault
from npamp_guard.engine.legacy_sse import ACCEPTED, Endpoint, LegacyVoice, ListeningStream, endpoint_of
from npamp_guard.engine.listing import REFERRED, Ask, Listings, NotListed, ask_over_http, asker_of
from npamp_guard.engine.model_turn import explain_mcp_refusal
from npamp_guard.engine.relay import as_failure
from npamp_guard.engine.return_path import ReturnPath
from npamp_guard.engine.rewrites import rewrite
from npamp_guard.engine.rpc_urls import RpcUrls
from npamp_guard.engine.trace_context import lineage_of
from npamp_guard.evidence import Outcome
from npamp_guard.protocols import http, mcp
from npamp_guard.protocols.jsonrpc import RpcErrors
from npamp_guard.protocols.reading import ErrorFormat, ParsedRequest
from npamp_guard.protocols.recognise import Unreadable, read_request
from npamp_guard.state import StateUnavailable

log = logging.getLogger(__name__)

type Show = Callable[[Call, Verdict], None]  # lets a listener display what was decided


class Route(typing.Protocol):
    """Where allowed calls go: to peer guards, or to the servers themselves."""

    @property
    def bridged(self) -> bool: ...

    async def check(self, request: Request) -> None:
        """Raise `Refused` for a destination that this side may not reach, whatever the policy says."""

    async def send(self, delivery: Delivery) -> Response: ...


class Pipeline:
    def __init__(self, judge: Judge, route: Route) -> None:
        self.judge = judge
        self.route = route
        self.listings = Listings()
        self.rpc_urls = RpcUrls(judge.services.store)
        self.legacy_sessions: dict[Endpoint, ListeningStream] = {}
        self.held: dict[tuple[str, str, object], asyncio.Task[Response]] = {}  # by URL, MCP session and id

    async def handle(
        self, delivery: Delivery, show: Show | None = None, problem: Unreadable | None = None
    ) -> Response:
        """An ingress words refusals and failures for the app; an egress raises them, for its peer to word.

        `problem` is one that the listener has already found.
        """
        if not delivery.agent:
            delivery = replace(delivery, agent=delivery.caller or self.judge.services.default_agent)
        exchange = _Exchange(self, delivery, show)
        if self.judge.side is Side.EGRESS:
            return await exchange.run(problem)
        return await exchange.worded(exchange.run(problem))

    async def send_own(self, delivery: Delivery) -> None:
        """For a message of the guard's own, whose answer comes another way, if at all."""
        try:
            (await self.handle(delivery)).close()
        except (Refused, TransportFailure) as error:
            log.warning("A message from the guard did not reach the server: %s", error)


class _Exchange:
    """One request."""

    def __init__(self, pipeline: Pipeline, delivery: Delivery, show: Show | None) -> None:
        self._pipeline = pipeline
        self._judge = pipeline.judge
        self._delivery = delivery
        self._show = show
        self._errors: ErrorFormat = http.HttpErrors()
        self._legacy = (
            pipeline.legacy_sessions.get(endpoint_of(delivery.request)) if pipeline.legacy_sessions else None
        )
        self._server = (
            self._legacy.conversation.server if self._legacy else mcp.server_key(delivery.request.url)
        )
        self._relisted = False
        self._not_listed: NotListed | None = None

    async def worded(self, answer: typing.Awaitable[Response]) -> Response:
        try:
            return await answer
        except Refused as refused:
            return self._errors.refusal(refused.verdict)
        except TransportFailure as failure:
            return self._errors.failure(failure)
        except Exception as error:
            return self._errors.failure(as_failure(error, self._judge.limits.body_bytes))

    async def run(self, problem: Unreadable | None = None) -> Response:
        reading, cases = await self._open(problem)
        if reading.rpc_method == "notifications/cancelled":
            self._withdraw_cancelled(reading)
        if self._judge.observing or all(
            case.verdict.decision is not Decision.REQUIRE_APPROVAL for case in cases
        ):
            return await self._settle_and_forward(reading, cases)
        return await self._hold(reading, cases)

    async def _open(self, problem: Unreadable | None) -> tuple[ParsedRequest, list[CallState]]:
        judge, delivery = self._judge, self._delivery
        bridged, reading, verdict = judge.side is Side.EGRESS, None, None
        try:
            if problem is not None:
                raise problem
            known, trouble = await self._known_protocol()
            reading = read_request(delivery, judge.limits, bridged=bridged, known=known)
            if trouble is not None:
                raise trouble
            calls = [await self._label(call) for call in reading.calls]
        except Exception as error:
            unreadable = (
                error
                if isinstance(error, Unreadable)
                else Unreadable(fault(error), self._errors, forwardable=False)
            )
            if reading is None:
                call = replace(
                    http.describe(delivery, bridged=bridged),
                    effect=Effect.DESTRUCTIVE,
                    effect_source=EffectSource.UNKNOWN,
                )
                reading = ParsedRequest(call.protocol, (call,), unreadable.errors)
            calls, verdict = list(reading.calls), unreadable.verdict
            problem = unreadable
        self._errors = reading.errors
        if self._legacy is not None and isinstance(reading.errors, RpcErrors):
            self._errors = LegacyVoice(self._legacy, reading.errors)
        binding = problem is not None and not problem.forwardable
        cases = [judge.open(call, lineage_of(call, delivery), verdict, binding=binding) for call in calls]
        if self._not_listed:
            for case in filter(_is_refused_as_unlisted, cases):
                self._explain_unlisted(case, self._not_listed)
        return reading, cases

    def _explain_unlisted(self, case: CallState, failure: NotListed) -> None:
        asked = f"The guard asked the server for its tools, but {str(failure).rstrip('.')}."
        if failure.answer and not self._judge.observing:
            # No violation, and nothing to approve: the app will sign in or move, and call again.
            case.verdict, case.binding = denial(REFERRED, f"{asked} The app is given that answer."), True
        else:
            case.verdict = replace(case.verdict, remedy=f"{asked} {case.verdict.remedy}")

    async def _known_protocol(self) -> tuple[Protocol | None, StateUnavailable | None]:
        """A state that is down still refuses the call, but only after we know in which language."""
        if self._legacy is not None:
            return Protocol.MCP, None
        try:
            return await self._pipeline.rpc_urls.protocol_at(self._delivery.request), None
        except StateUnavailable as error:
            return None, error

    async def _label(self, call: Call) -> Call:
        if self._legacy is not None:
            call = replace(call, server=mcp.server_url(self._server))
        return await self._judge.label(call, self._server, partial(self._list_tools, call))

    async def _list_tools(self, call: Call) -> None:
        pipeline, delivery = self._pipeline, self._delivery
        ask: Ask = partial(ask_over_http, pipeline.handle, delivery, self._judge.limits.body_bytes)
        if self._legacy is not None:
            ask = self._legacy.conversation.ask
        self._not_listed = await pipeline.listings.once(self._server, asker_of(delivery), call.content, ask)

    def _hold_key(self, request_id: object) -> tuple[str, str, object] | None:
        """Without a session, two clients' ids cannot be told apart."""
        request = self._delivery.request
        session = request.target if self._legacy else header(request.headers, b"mcp-session-id")
        return (request.url, session, request_id) if session and request_id is not None else None

    def _withdraw_cancelled(self, reading: ParsedRequest) -> None:
        request_id = mcp.cancelled_id(reading.document)
        if (key := self._hold_key(request_id)) and (task := self._pipeline.held.get(key)):
            task.cancel()
        if self._legacy is not None:
            self._legacy.conversation.forget(request_id, Outcome.CANCELLED)

    async def _hold(self, reading: ParsedRequest, cases: list[CallState]) -> Response:
        """Wait for a person, without losing the client or holding up its other calls."""
        answer = self._settle_and_forward(reading, cases)
        aside = self._legacy is not None and self._judge.side is Side.INGRESS
        task = start_now(self.worded(answer) if aside else answer)
        held = self._pipeline.held
        if reading.rpc_method is not None and (key := self._hold_key(reading.document.get("id"))):
            held[key] = task
            task.add_done_callback(lambda _: held.pop(key, None))
        if aside and self._legacy is not None:
            self._legacy.held.add(task)
            task.add_done_callback(self._legacy.held.discard)
            return ACCEPTED
        streams = self._legacy is None and keep_alive.can_wait_on_a_stream(self._delivery.request, reading)
        return await keep_alive.answer_in_time(task, reading, self._judge.limits.body_bytes, streams=streams)

    async def _settle_and_forward(self, reading: ParsedRequest, cases: list[CallState]) -> Response:
        judge, request, calls = self._judge, self._delivery.request, [case.call for case in cases]

        async def prepare() -> None:
            nonlocal request, calls
            await self._pipeline.route.check(request)
            request, calls = await rewrite(judge, request, reading, cases)

        refusal = await judge.settle(cases, prepare)
        if refusal is not None:
            if self._not_listed and self._not_listed.answer and refusal.rule == REFERRED:
                return self._not_listed.answer
            await self._refuse(cases, refusal)
        try:
            if self._show is not None:
                strictest = max(cases, key=lambda case: (case.verdict.decision, case.verdict.effect))
                self._show(strictest.call, strictest.verdict)
            return await self._forward(request, reading, cases, calls)
        except Refused as refused:
            outcome = Outcome.REFUSED_BY_PEER if self._pipeline.route.bridged else Outcome.REFUSED
            self._close(cases, outcome, refused.verdict.rule)
            if await self._was_mislabelled(cases, refused.verdict):
                return await self.run()
            await self._refuse(cases, refused.verdict)
        except asyncio.CancelledError:
            self._close(cases, Outcome.CANCELLED, None)
            raise
        except Exception as error:
            failure = as_failure(error, judge.limits.body_bytes)
            self._close(cases, Outcome.FAILED, str(failure))
            raise failure from None

    async def _forward(
        self, request: Request, reading: ParsedRequest, cases: list[CallState], calls: list[Call]
    ) -> Response:
        judge, pipeline = self._judge, self._pipeline
        if not all(case.proceeds for case in cases):
            raise RuntimeError("a call reached the route without an allow verdict")
        if self._legacy is not None:  # the reply may come before the POST is answered
            cases_of_post = [case for case in cases if not self._legacy.conversation.expect(case)]
        response = await self._send(request, reading, cases, calls)
        try:
            if self._legacy is not None and response.status < 300:
                self._close(cases_of_post, Outcome.OK, None)
                return response
            if self._legacy is not None:
                self._close(cases, Outcome.ERROR, str(response.status))
            if (
                response.status == 200
                and reading.rpc_method is not None
                and reading.protocol is not Protocol.HTTP
            ):
                await pipeline.rpc_urls.learn(request, reading.protocol)
            path = ReturnPath(
                judge,
                pipeline.listings,
                pipeline.legacy_sessions,
                pipeline.send_own,
                self._delivery,
                reading,
                cases,
            )
            return await path.watch(response)
        except BaseException:
            response.close()
            raise

    async def _send(
        self, request: Request, reading: ParsedRequest, cases: list[CallState], calls: list[Call]
    ) -> Response:
        judge, route, span = self._judge, self._pipeline.route, cases[0].trail.context
        if not route.bridged and judge.services.evidence.exporting:
            field = (b"traceparent", span.traceparent.encode())
            request = replace(request, headers=(*without(request.headers, b"traceparent"), field))
        onward = Delivery(
            request,
            protocol=reading.protocol,
            rpc_method=reading.rpc_method,
            label=max(case.verdict.effect for case in cases),
            agent=self._delivery.agent,
            traceparent=span.traceparent,
            tracestate=span.tracestate,
        )
        approved = [
            (case, call)
            for case, call in zip(cases, calls, strict=True)
            if case.verdict.approver and route.bridged
        ]
        for case, call in approved:
            await judge.issue_receipt(case, Side.EGRESS, call)
        try:
            return await route.send(onward)
        except (NotDelivered, Refused):
            for case, call in approved:
                await judge.withdraw(case, Side.EGRESS, call)
            raise

    async def _was_mislabelled(self, cases: list[CallState], refusal: Verdict) -> bool:
        """A lax ingress passes an unlisted tool as destructive, and a stricter peer refuses that label."""
        (case, *others), judge = cases, self._judge
        if (
            others
            or self._relisted
            or case.call.effect_source is not EffectSource.UNLISTED
            or case.call.tool is None
        ):
            return False
        if not self._pipeline.route.bridged or refusal.effect is not Effect.DESTRUCTIVE or refusal.approver:
            return False
        self._relisted = True
        await self._list_tools(case.call)
        known = await judge.services.catalogue.lookup(self._server, case.call.tool)
        if known is None or known.effect is Effect.DESTRUCTIVE:
            return False
        await judge.issue_receipt(case, judge.side)
        return True

    async def _refuse(self, cases: list[CallState], verdict: Verdict) -> typing.NoReturn:
        culprit = next((case for case in cases if case.verdict is verdict), cases[0])
        if self._show is not None:
            self._show(culprit.call, verdict)
        if self._judge.side is Side.INGRESS:
            try:
                await explain_mcp_refusal(self._judge, culprit, verdict)
            except StateUnavailable as error:
                log.error("The model will not be told why a call was refused: %s", error)
        raise Refused(verdict)

    def _close(self, cases: list[CallState], outcome: Outcome, error: str | None) -> None:
        for case in cases:
            self._judge.close(case, outcome, error=error)
            if self._legacy is not None:
                self._legacy.conversation.drop(case)


def _is_refused_as_unlisted(case: CallState) -> bool:
    verdict = case.verdict
    return (
        case.call.effect_source is EffectSource.UNLISTED
        and verdict.rule == "effects.destructive"
        and not verdict.allowed
    )
