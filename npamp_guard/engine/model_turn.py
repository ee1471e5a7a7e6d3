"""Tool calls in a model's reply: judge them before the app can run them, and tell the model why next turn."""

import hashlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from npamp_guard.core.calls import (
    Call,
    Decision,
    Effect,
    EffectSource,
    Origin,
    Protocol,
    Side,
    Usage,
    Verdict,
    denial,
)
from npamp_guard.core.errors import Refused
from npamp_guard.engine.judge import CallState, Judge
from npamp_guard.engine.keep_alive import ticking
from npamp_guard.evidence import Outcome
from npamp_guard.formats import sse
from npamp_guard.protocols import mcp, replies
from npamp_guard.protocols.reading import Dialect
from npamp_guard.state import key

REASON_SECONDS = 24 * 3600  # how long the model can still be told why a call was refused
ASKED_SECONDS = 3600  # how long an MCP call can still be traced to the reply that asked for it


def _reason_key(judge: Judge, session: str, call_id: str) -> str:
    return key("reason", judge.side, session, hashlib.sha256(key(call_id).encode()).hexdigest())


def _asked_key(judge: Judge, session: str, call: Call) -> str:
    fingerprint = hashlib.sha256(json.dumps([call.tool, call.arguments], sort_keys=True).encode())
    return key("asked", judge.side, session, fingerprint.hexdigest())


async def _remember(judge: Judge, session: str, call_id: str, tool: str, verdict: Verdict | None) -> None:
    """An allowed call clears the note, because some models reuse ids."""
    note = "" if verdict is None else json.dumps([tool, verdict.explanation])
    await judge.services.store.put_note(_reason_key(judge, session, call_id), note, REASON_SECONDS)


async def explain_mcp_refusal(judge: Judge, case: CallState, verdict: Verdict) -> None:
    """MAF shows the model only that the function failed, so the reason goes into the next request."""
    if case.call.tool is not None:
        (call_id,) = await judge.services.store.get_notes([_asked_key(judge, case.session, case.call)])
        if call_id:
            await _remember(judge, case.session, json.loads(call_id), case.call.tool, verdict)


async def with_reasons(judge: Judge, session: str, dialect: Dialect, document: Any) -> Any | None:
    """The request with each refused call's reason as its result; None if it answers no such call."""
    ids = replies.answered_ids(dialect, document)
    if not ids:
        return None
    notes = await judge.services.store.get_notes([_reason_key(judge, session, call_id) for call_id in ids])
    denials = {
        call_id: replies.Denial(*json.loads(note)) for call_id, note in zip(ids, notes, strict=True) if note
    }
    return replies.amend(dialect, document, denials) if denials else None


class ModelTurn:
    """The watcher of one reply."""

    def __init__(
        self, judge: Judge, turn: CallState, dialect: Dialect, document: Any, keep_alive: Callable[[], object]
    ) -> None:
        self.rewrites = not judge.observing
        self._given_up = False
        self._judge = judge
        self._turn = turn
        self._keep_alive = keep_alive
        self._gate = replies.gate_for(dialect, self._rule_on, judge.limits.body_bytes, document)
        self.usage: Usage | None = None

    @property
    def ended(self) -> bool:
        return self._gate.ended

    async def event(self, event: sse.Event) -> bytes:
        return await self._through(self._gate.event, event, event.raw)

    async def finish(self) -> bytes:
        released = await self._through(lambda _: self._gate.finish(), None, b"")
        await self._note_missing_usage()
        return released

    async def whole(self, body: bytes) -> bytes:
        released = await self._through(self._gate.whole, body, body)
        await self._note_missing_usage()
        return released

    async def refuse_reply(self, problem: str) -> None:
        """Raises `Refused`, unless the guard only observes."""
        judge, turn = self._judge, self._turn
        reason = f"The reply could ask for a tool, and cannot be judged: {problem}."
        verdict = denial(
            "guard.unreadable_reply", reason, "The model's server must answer in a standard form."
        )
        call = replace(turn.call, method="reply", origin=Origin.MODEL, arguments=None, content=None)
        self._given_up = True
        if not (await judge.rule_on(call, turn.lineage, verdict)).proceeds:
            judge.close(turn, Outcome.FAILED, error=verdict.rule)
            raise Refused(verdict)

    async def _through[T](self, step: Callable[[T], Awaitable[bytes]], part: T, raw: bytes) -> bytes:
        if self._given_up:
            return raw
        try:
            released = await step(part)
        except replies.UnreadableReply as problem:
            await self.refuse_reply(str(problem))
            return raw
        if self._gate.usage is not self.usage:
            await self._spend()  # before the app, having seen the end, can start its next turn
        return raw if self._judge.observing else released

    async def _note_missing_usage(self) -> None:
        if self.usage is None:
            await self._spend()

    async def _spend(self) -> None:
        """Some servers report a running total, so only what is new is charged."""
        turn, before, new = self._turn, self.usage, self._gate.usage
        self.usage = new
        if new is not None and before is not None:
            added = (
                max(new.input_tokens - before.input_tokens, 0),
                max(new.output_tokens - before.output_tokens, 0),
            )
            new = Usage(new.model, *added)
        if turn.call.effect_source is EffectSource.INVOCATION and turn.call.protocol is Protocol.OPENAI:
            admission = self._judge.services.admission
            await admission.spend(turn.policy, turn.call, new, side=self._judge.side, session=turn.session)

    async def _rule_on(self, asked: replies.ToolCall) -> Verdict:
        judge = self._judge
        call = await self._describe(asked)
        flaw = None
        if asked.flaw:
            remedy = "Ask for it again, with well-formed arguments."
            flaw = denial("guard.ambiguous", f"The tool call cannot be judged. {asked.flaw}", remedy)
        with ticking(self._keep_alive):
            case = await judge.rule_on(call, self._turn.lineage, flaw)
        await _remember(judge, case.session, asked.id, asked.name, None if case.proceeds else case.verdict)
        if not case.proceeds:
            return case.verdict
        if judge.side is Side.EGRESS:
            await judge.issue_receipt(case, Side.INGRESS)
        if call.protocol is Protocol.MCP:
            await judge.issue_receipt(case, judge.side)
            await judge.services.store.put_note(
                _asked_key(judge, case.session, call), json.dumps(asked.id), ASKED_SECONDS
            )
        return replace(case.verdict, decision=Decision.ALLOW)

    async def _describe(self, asked: replies.ToolCall) -> Call:
        """A name that MCP servers list is judged as a call to whichever of them fares worst."""
        turn = self._turn.call
        local = Call(
            protocol=turn.protocol,
            method=mcp.TOOLS_CALL,
            effect=Effect.DESTRUCTIVE,
            effect_source=EffectSource.UNLISTED,
            origin=Origin.MODEL,
            url=turn.url,
            tool=asked.name,
            arguments=asked.arguments,
            content=asked.arguments,
            agent=turn.agent,
            caller=turn.caller,
        )
        remote = [
            replace(
                local,
                protocol=Protocol.MCP,
                server=mcp.server_url(known.server),
                effect=known.effect,
                effect_source=known.effect_source,
            )
            for known in await self._judge.services.catalogue.named(asked.name)
        ]
        if len(remote) < 2:
            return remote[0] if remote else local
        return max(remote, key=lambda call: (self._judge.policy.decide(call).decision, call.effect))
