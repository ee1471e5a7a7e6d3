"""Label, decide, admit and record. Every call on every transport passes through here."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from npamp_guard.core.calls import Call, Decision, Effect, EffectSource, Side, Usage, Verdict, denial
from npamp_guard.core.errors import Refused
from npamp_guard.engine.admission import Admission
from npamp_guard.engine.trace_context import TraceContext
from npamp_guard.evidence import AuditUnwritable, CallRecorder, Evidence, Outcome
from npamp_guard.policy import Policy, PolicyFile
from npamp_guard.settings.model import Settings
from npamp_guard.state import Catalogue, StateUnavailable, Store

log = logging.getLogger(__name__)


def fault(error: Exception) -> Verdict:
    """The refusal for a call that could not be judged."""
    if isinstance(error, Refused):
        return error.verdict
    if isinstance(error, AuditUnwritable):
        return denial("guard.audit", "The guard cannot write its audit log.", "Free space for it.")
    if isinstance(error, StateUnavailable):
        log.error("A call is refused: %s", error)
        return denial("guard.state", "The guard cannot reach its state.", "Its log says why.")
    log.error("A call is refused because judging it failed", exc_info=error)
    return denial("guard.fault", "The guard failed while judging this call.", "Its log has the details.")


@dataclass(slots=True, eq=False)
class CallState:
    """One call on one side, from its first verdict to its outcome."""

    call: Call
    verdict: Verdict
    policy: Policy
    session: str
    trail: CallRecorder
    binding: bool = False  # the verdict holds even under --observe
    proceeds: bool = False  # set only once the decision is in the audit log
    rewrites: list[str] = field(default_factory=list)

    @property
    def lineage(self) -> TraceContext:
        """For the calls that arise from this one."""
        return TraceContext(self.trail.context)


@dataclass(frozen=True, slots=True)
class Services:
    """What the two sides of one process share."""

    settings: Settings
    policies: PolicyFile
    store: Store
    catalogue: Catalogue
    admission: Admission
    evidence: Evidence
    run_id: str | None = None

    @property
    def default_agent(self) -> str:
        return self.settings.agent or self.policies.current.agent or "app"


class Judge:
    def __init__(self, side: Side, services: Services) -> None:
        self.side = side
        self.services = services
        self.limits = services.settings.limits
        self.observing = services.settings.observe
        self.open_cases: set[CallState] = set()
        self.busy_cases: set[CallState] = set()  # those that a shutdown waits for

    @property
    def policy(self) -> Policy:
        return self.services.policies.current

    def session_of(self, call: Call) -> str:
        return self.services.run_id or (f"{call.caller}/{call.agent}" if call.caller else call.agent)

    async def label(self, call: Call, server: str, list_tools: Callable[[], Awaitable[object]]) -> Call:
        """Give a tool call the effect that the server's own list gives it."""
        if call.tool is None:
            return call
        known = await self.services.catalogue.lookup(server, call.tool)
        if known is None and self._only_lacks_a_listing(call):
            await list_tools()
            known = await self.services.catalogue.lookup(server, call.tool)
        return (
            call if known is None else replace(call, effect=known.effect, effect_source=known.effect_source)
        )

    def _only_lacks_a_listing(self, call: Call) -> bool:
        as_it_is = self.policy.decide(call).decision
        return any(
            self.policy.decide(replace(call, effect=effect, effect_source=EffectSource.HINTS)).decision
            < as_it_is
            for effect in Effect
        )

    def open(
        self, call: Call, lineage: TraceContext, verdict: Verdict | None = None, *, binding: bool = True
    ) -> CallState:
        """Ask the policy, unless the guard has a `verdict` of its own. `settle` must follow."""
        policy, session = self.policy, self.session_of(call)
        binding = binding and verdict is not None
        if verdict is None and len(self.open_cases) >= self.limits.open_calls:
            reason = f"The guard already has {self.limits.open_calls} calls open."
            verdict, binding = denial("guard.busy", reason, "Raise `limits.open_calls`.", call.effect), True
        if verdict is None:
            try:
                verdict = policy.decide(call)
            except Exception as error:
                verdict, binding = fault(error), True
        trail = self.services.evidence.begin(
            call, self.side, session=session, parent=lineage.parent, link=lineage.link, facts=lineage.facts
        )
        case = CallState(call, verdict, policy, session, trail, binding)
        self.open_cases.add(case)
        self.busy_cases.add(case)
        return case

    async def settle(
        self, cases: Sequence[CallState], prepare: Callable[[], Awaitable[None]] | None = None
    ) -> Verdict | None:
        """Reach and record final verdicts on cases that stand or fall together. Returns the refusal, if any.

        `prepare` runs once the policy has let them by, and may raise `Refused`.
        """
        try:
            await self._admit(cases, prepare)
        except asyncio.CancelledError:
            self._overrule(cases, denial("guard.caller_left", "The caller left before the call was allowed."))
            self._record(cases, Outcome.CANCELLED)
            raise
        except Exception as error:
            self._overrule(cases, fault(error))
        return self._record(cases, Outcome.REFUSED)

    async def rule_on(self, call: Call, lineage: TraceContext, verdict: Verdict | None = None) -> CallState:
        """Judge a call that is handed to the app rather than forwarded, and so has no outcome to wait for."""
        case = self.open(call, lineage, verdict, binding=False)
        await self.settle([case])
        self.close(case, Outcome.RELEASED)
        return case

    def close(
        self,
        case: CallState,
        outcome: Outcome,
        *,
        status: int | None = None,
        error: str | None = None,
        usage: Usage | None = None,
        result: Any = None,
    ) -> None:
        """Only the first outcome counts."""
        self.open_cases.discard(case)
        self.busy_cases.discard(case)
        case.trail.finish(outcome, status=status, error=error, usage=usage, result=result)

    async def issue_receipt(self, case: CallState, side: Side, call: Call | None = None) -> None:
        await self.services.admission.issue_receipt(
            case.policy, call or case.call, case.verdict, side=side, session=case.session, by=self.side
        )

    async def withdraw(self, case: CallState, side: Side, call: Call) -> None:
        await self.services.admission.withdraw(
            case.policy, call, case.verdict, side=side, session=case.session, by=self.side
        )

    def _stops(self, case: CallState) -> bool:
        return not case.verdict.allowed and (case.binding or not self.observing)

    async def _admit(self, cases: Sequence[CallState], prepare: Callable[[], Awaitable[None]] | None) -> None:
        denied = [case for case in cases if case.verdict.decision is Decision.DENY and self._stops(case)]
        if not denied and prepare is not None:
            await prepare()
        # A denied call is admitted too: that is where the incident response begins.
        for case in denied or cases:
            if not case.binding:
                case.verdict = await self._admit_one(case)
            if self._stops(case) and not denied:
                return

    async def _admit_one(self, case: CallState) -> Verdict:
        return await self.services.admission.admit(
            case.policy,
            case.call,
            case.verdict,
            side=self.side,
            session=case.session,
            on_hold=lambda verdict: case.trail.held(verdict, case.policy.digest),
        )

    def _overrule(self, cases: Sequence[CallState], verdict: Verdict) -> None:
        for case in cases:
            if case.verdict.decision is not Decision.DENY or not self._stops(case):
                case.verdict, case.binding = replace(verdict, effect=case.verdict.effect), True

    def _record(self, cases: Sequence[CallState], outcome_if_refused: Outcome) -> Verdict | None:
        stopped = [case.verdict for case in cases if self._stops(case)]
        refusal = max(stopped, key=lambda verdict: verdict.decision, default=None)
        if refusal is not None and len(cases) > 1:
            reason = f"Another call in its batch is refused (rule {refusal.rule})."
            self._overrule(cases, denial("guard.batch", reason, "Send the calls one by one."))
        for case in cases:
            enforced = case.binding or not self.observing
            rewrites = tuple(case.rewrites) if refusal is None else ()
            try:
                case.trail.decided(case.verdict, case.policy.digest, enforced=enforced, rewrites=rewrites)
            except Exception as error:
                refusal = refusal or replace(fault(error), effect=case.verdict.effect)
                self._overrule(cases, refusal)
        for case in cases:
            if refusal is None:
                case.proceeds = True
            else:
                self.close(case, outcome_if_refused)
        return refusal
