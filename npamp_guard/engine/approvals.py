"""Hold a call until a person answers. Anything but a yes is a no."""

import asyncio
import contextlib
import json
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from npamp_guard.core.calls import Call, Decision, Side, Verdict
from npamp_guard.core.text import printable
from npamp_guard.engine.webhook import Webhooks
from npamp_guard.policy import mask_for_approver
from npamp_guard.state import Answer, HeldCall, StateUnavailable, Store, WaitingRoom
from npamp_guard.state.limits import LEASE_SECONDS, MAX_SHOWN_CHARS, MAX_WAITING

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2


def approved(verdict: Verdict, by: str) -> Verdict:
    return replace(verdict, decision=Decision.ALLOW, reason=f"Approved by {by}.", remedy="", approver=by)


def _refused(verdict: Verdict, reason: str, remedy: str = "", by: str | None = None) -> Verdict:
    return replace(verdict, decision=Decision.DENY, reason=reason, remedy=remedy, approver=by)


class Approvals:
    def __init__(self, store: Store, seconds: float, webhooks: Webhooks, mask: Callable[[Any], Any]) -> None:
        self._room = WaitingRoom(store)
        self._seconds = seconds
        self._webhooks = webhooks
        self._mask = mask
        self._holder = secrets.token_hex(8)
        self._held: dict[str, asyncio.Future[Answer | None]] = {}
        self._ended: set[str] = set()  # but still in the store
        self._watcher: asyncio.Task[None] | None = None

    async def ask(
        self, call: Call, verdict: Verdict, side: Side, on_hold: Callable[[Verdict], None]
    ) -> Verdict:
        if len(self._held) >= MAX_WAITING:
            reason = f"The call needs approval, and {MAX_WAITING} others are waiting already."
            return _refused(verdict, reason, "Answer them with `npamp-guard approvals`.")
        on_hold(verdict)
        held = self._describe(call, verdict, side)
        future = self._held[held.id] = asyncio.get_running_loop().create_future()
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            await self._room.enter(held)
            self._webhooks.announce("approval", call, verdict, side, held_id=held.id)
            log.warning(
                "%s waits %g s for approval %s; see `npamp-guard approvals`",
                printable(held.tool or held.method),
                self._seconds,
                held.id,
            )
            answer = await asyncio.wait_for(future, self._seconds)
        except TimeoutError:
            reason = f"The call needs approval, and nobody answered within {self._seconds:g} s."
            remedy = (
                "Answer in the console or with `npamp-guard approvals`, or raise limits.approval_seconds."
            )
            return _refused(verdict, reason, remedy)
        finally:
            del self._held[held.id]
            self._ended.add(held.id)
        if answer is None:
            return _refused(verdict, "The call needs approval, and the guard stopped before anyone answered.")
        if answer.approved:
            return approved(verdict, answer.by)
        return _refused(verdict, "The call needs approval, and an operator denied it.", by=answer.by)

    def _describe(self, call: Call, verdict: Verdict, side: Side) -> HeldCall:
        arguments = call.content if call.arguments is None and call.tool is None else call.arguments
        # In ASCII, so that an invisible or look-alike character cannot hide from the operator.
        shown = json.dumps(mask_for_approver(arguments), indent=2)
        now = time.time()
        return HeldCall(
            id=secrets.token_hex(6),
            holder=self._holder,
            since=now,
            deadline=now + self._seconds,
            side=side.value,
            origin=call.origin.value,
            agent=self._label(call.agent),
            protocol=str(call.protocol),
            method=self._label(call.method),
            tool=call.tool and self._label(call.tool),
            server=self._label(call.server),
            effect=str(verdict.effect),
            rule=verdict.rule,
            reason=self._label(verdict.reason),
            arguments=shown[:MAX_SHOWN_CHARS],
            omitted=max(0, len(shown) - MAX_SHOWN_CHARS),
        )

    def _label(self, text: str) -> str:
        return printable(self._mask(text), 2_000)

    async def _watch(self) -> None:
        """One poll serves all the calls that this process holds."""
        renewed = time.monotonic()
        while self._held or self._ended:
            await asyncio.sleep(POLL_SECONDS)
            with contextlib.suppress(StateUnavailable):  # the calls go on waiting, until their deadlines
                for id_, answer in (await self._room.answers(list(self._held))).items():
                    if (future := self._held.get(id_)) and not future.done():
                        future.set_result(answer)
                await self._clear_ended()
                if time.monotonic() - renewed > LEASE_SECONDS / 5:
                    await self._room.renew_lease(self._holder)
                    renewed = time.monotonic()

    async def _clear_ended(self) -> None:
        if ended := list(self._ended):
            await self._room.leave(ended)
            self._ended.difference_update(ended)

    async def close(self) -> None:
        for id_, future in self._held.items():
            self._ended.add(id_)
            if not future.done():
                future.set_result(None)
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        with contextlib.suppress(StateUnavailable):  # the lease runs out instead
            await self._clear_ended()
