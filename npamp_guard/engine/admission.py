"""The part of a decision that needs memory: sessions, budgets, approvals and incidents."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from npamp_guard.core.calls import Call, Decision, Severity, Side, Usage, Verdict, denial
from npamp_guard.engine.approvals import Approvals, approved
from npamp_guard.engine.budgets import Budget, Meter, counts_anything
from npamp_guard.engine.incidents import Incidents, can_block
from npamp_guard.engine.receipts import Receipt, Receipts
from npamp_guard.engine.sessions import Session, Sessions
from npamp_guard.engine.webhook import Webhooks
from npamp_guard.policy import OnExceeded, Policy
from npamp_guard.settings.model import Settings
from npamp_guard.state import Charge, StateUnavailable, Store, key

log = logging.getLogger(__name__)

NOTIFY_SECONDS = 3_600  # between notices about one spending limit


class _Stopped(Exception):
    """Ends an admission with a denial. A violation is the agent's doing, and calls for a response."""

    def __init__(self, verdict: Verdict, *, violation: bool) -> None:
        self.verdict = verdict
        self.violation = violation


def _exceeded(meter: Meter, verdict: Verdict, decision: Decision) -> Verdict:
    limit = meter.limit
    return Verdict(decision, verdict.effect, limit.rule, meter.reason, meter.remedy, limit.severity)


class Admission:
    """Under `observe` it counts as usual, but asks nobody and returns what would have been."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        *,
        note: Callable[..., None],
        mask: Callable[[Any], Any],
        terminate: Callable[[str], None] | None,
    ) -> None:
        self._store = store
        self._settings = settings
        self._note = note
        # Where there is a child to end, the session is its run.
        self._sessions = Sessions(store, None if terminate else settings.limits.session_idle_seconds)
        self._passes = Receipts(store)
        self._webhooks = Webhooks(settings.webhook, mask)
        self._approvals = Approvals(store, settings.limits.approval_seconds, self._webhooks, mask)
        self._incidents = Incidents(
            self._sessions, self._webhooks, note, terminate, enforced=not settings.observe
        )
        self._warned_of_no_usage = False

    async def admit(
        self,
        policy: Policy,
        call: Call,
        verdict: Verdict,
        *,
        side: Side,
        session: str,
        on_hold: Callable[[Verdict], None],
    ) -> Verdict:
        """Turn the policy's verdict into the final one. Cancelling this withdraws a held call."""
        if verdict.allowed and not counts_anything(policy.limits) and not can_block(policy.incident):
            return verdict
        try:
            if verdict.decision is Decision.DENY:
                raise _Stopped(verdict, violation=True)
            return await self._admit(policy, call, verdict, side, session, on_hold)
        except _Stopped as stopped:
            if stopped.violation:
                await self._incidents.respond(policy.incident, call, stopped.verdict, side, session)
            return stopped.verdict
        except StateUnavailable as error:
            log.error("A call is refused: %s", error)
            reason = "The guard cannot reach its state, and so cannot check limits or approvals."
            return denial("guard.state", reason, "Its log says why.", verdict.effect)

    async def _admit(
        self,
        policy: Policy,
        call: Call,
        verdict: Verdict,
        side: Side,
        session: str,
        on_hold: Callable[[Verdict], None],
    ) -> Verdict:
        current = await self._live_session(policy, session, verdict)
        meters = self._meters(policy, call, side, current)
        if verdict.allowed and not meters:
            return verdict
        earlier = await self._passes.take_own(call, side, session) or Receipt([], None)
        meters = [meter for meter in meters if meter.charge.tally not in earlier.counted]

        if verdict.allowed:
            verdict = await self._charge(meters, call, verdict, side)
            if verdict.allowed:
                return replace(verdict, approver=earlier.approver) if earlier.approver else verdict
        elif (over := await self._first_blocking(meters)) is not None:  # before troubling anyone
            raise _Stopped(_exceeded(over, verdict, Decision.DENY), violation=True)

        if not self._settings.observe:
            vouched = await self._passes.take_from_other_side(call, side)
            if approver := earlier.approver or (vouched and vouched.approver):
                verdict = approved(verdict, approver)
            else:
                verdict = await self._approvals.ask(call, verdict, side, on_hold)
                if not verdict.allowed:
                    raise _Stopped(verdict, violation=verdict.approver is not None)
                await self._live_session(policy, session, verdict)  # it may have been blocked meanwhile
        # The person's yes covers every limit that would have asked for one.
        asks = OnExceeded.REQUIRE_APPROVAL
        meters = [meter.lifted() if meter.limit.on_exceeded is asks else meter for meter in meters]
        return await self._charge(meters, call, verdict, side)

    async def _live_session(self, policy: Policy, name: str, verdict: Verdict) -> Session:
        session = await self._sessions.touch(name)
        if session.blocked_by is not None and can_block(policy.incident):
            reason = f"This session was blocked after it violated rule {session.blocked_by}."
            remedy = f"{self._sessions.how_to_end} Blocking is ordered at {policy.incident.where}."
            raise _Stopped(denial("incident.blocked", reason, remedy, verdict.effect), violation=False)
        most = policy.limits.max_runtime_seconds
        if most is not None and time.time() - session.started >= most:
            reason = f"This session has passed the limit of {most:g} s from its first call."
            where = policy.limits.where.get("max_runtime_seconds")
            remedy = f"{self._sessions.how_to_end} Raise the limit at {where}."
            late = denial("limits.max_runtime_seconds", reason, remedy, verdict.effect)
            raise _Stopped(replace(late, severity=Severity.HIGH), violation=True)
        return session

    def _budget(self, policy: Policy, call: Call, side: Side, session: Session) -> Budget:
        return Budget(policy.limits, self._settings.prices, call, side, session, time.time())

    def _meters(self, policy: Policy, call: Call, side: Side, session: Session) -> list[Meter]:
        return list(self._budget(policy, call, side, session).meters())

    async def _first_blocking(self, meters: list[Meter]) -> Meter | None:
        blocking = [meter for meter in meters if meter.limit.on_exceeded is OnExceeded.BLOCK]
        index = await self._store.charge([meter.trial() for meter in blocking]) if blocking else None
        return None if index is None else blocking[index]

    async def _charge(self, meters: list[Meter], call: Call, verdict: Verdict, side: Side) -> Verdict:
        """Make every charge and return `verdict`; or none, and stop or return a request for approval."""
        meters = sorted(meters, key=lambda meter: meter.limit.on_exceeded is not OnExceeded.BLOCK)
        passed = []
        while meters and (index := await self._store.charge([m.charge for m in meters])) is not None:
            over = meters[index]
            if over.limit.on_exceeded is OnExceeded.BLOCK:
                refusal = replace(_exceeded(over, verdict, Decision.DENY), approver=verdict.approver)
                raise _Stopped(refusal, violation=True)
            if over.limit.on_exceeded is OnExceeded.REQUIRE_APPROVAL:
                return _exceeded(over, verdict, Decision.REQUIRE_APPROVAL)
            passed.append(over)
            meters[index] = over.lifted()
        for over in passed:
            await self._notify(over, call, _exceeded(over, verdict, Decision.ALLOW), side)
        return verdict

    async def _notify(self, over: Meter, call: Call, verdict: Verdict, side: Side) -> None:
        if (
            await self._store.charge([Charge(key("notified", over.limit.tally), 1, 1, NOTIFY_SECONDS)])
            is None
        ):
            log.warning("The spending limit at %s has been passed", over.limit.where)
            self._note("spending_limit", side=side.value, rule=verdict.rule, reason=verdict.reason)
            if not self._settings.observe:
                self._webhooks.announce("spending_limit", call, verdict, side)

    async def issue_receipt(
        self, policy: Policy, call: Call, verdict: Verdict, *, side: Side, session: str, by: Side
    ) -> None:
        """This call, admitted on side `by` with `verdict`, will be seen once more on `side`.

        Nobody is asked about that sighting again, and on the same side it is not counted again.
        """
        if not self._needs_pass(policy, verdict, side, by):
            return
        try:
            meters = (
                self._meters(policy, call, side, await self._sessions.touch(session)) if by is side else []
            )
            counted = [
                meter.charge.tally for meter in meters if meter.charge.amount and not meter.charge.once
            ]
            await self._passes.leave(Receipt(counted, verdict.approver), call, side, by, session)
        except StateUnavailable as error:
            log.error("A call may be counted or asked about twice: %s", error)

    async def withdraw(
        self, policy: Policy, call: Call, verdict: Verdict, *, side: Side, session: str, by: Side
    ) -> None:
        """Undo `expect_again`, if that sighting has not come."""
        if self._needs_pass(policy, verdict, side, by):
            try:
                await self._passes.withdraw(call, side, by, session)
            except StateUnavailable as error:
                log.error("An unused pass is left to expire: %s", error)

    @staticmethod
    def _needs_pass(policy: Policy, verdict: Verdict, side: Side, by: Side) -> bool:
        if verdict.decision is Decision.DENY:
            return False
        return verdict.approver is not None or (by is side and counts_anything(policy.limits))

    async def spend(
        self, policy: Policy, call: Call, usage: Usage | None, *, side: Side, session: str
    ) -> None:
        """Add what the reply to the model request `call` says that it used."""
        if not counts_anything(policy.limits):
            return
        try:
            budget = self._budget(policy, call, side, await self._sessions.touch(session))
            if usage is not None and (charges := budget.spent(usage)):
                await self._store.charge(charges)
            elif usage is None and budget.watches_usage() and not self._warned_of_no_usage:
                self._warned_of_no_usage = True
                log.warning("A model's reply gave no usage; token and cost limits do not see such replies")
        except StateUnavailable as error:
            log.error("A model's usage could not be counted: %s", error)

    async def close(self) -> None:
        await self._approvals.close()
        await self._webhooks.close()
