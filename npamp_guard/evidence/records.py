"""A `Call` and its `Verdict` as the fields of a record, and a record as a `Call` again."""

from operator import attrgetter
from typing import Any, NamedTuple

from npamp_guard.core.calls import Call, Effect, EffectSource, Origin, Side, Uninspectable, Verdict
from npamp_guard.evidence import limits
from npamp_guard.evidence.chain import Record, members
from npamp_guard.evidence.scrub import Scrubber, TooLarge

_NAMES = ("agent", "method", "tool", "offered_as", "http_method", "caller", "callee", "model")
_URLS = ("url", "server")
_NOTHING: tuple[object, ...] = (None, {}, [], "")
_ALWAYS = ("agent", "method", "tool", "url")
_ALL_BUT_THE_BODY = attrgetter(
    *_NAMES,
    *_URLS,
    "protocol",
    "effect",
    "effect_source",
    "origin",
    "reaches",
    "uninspectable",
    "claimed",
    "unlabeled",
)
_ALL_OF_A_VERDICT = attrgetter("decision", "effect", "rule", "reason", "remedy", "approver")


class Described(NamedTuple):
    """Part of a record, ready both to read and to write."""

    fields: Record
    json: bytes


def _described(fields: Record) -> Described:
    return Described(fields, members(fields))


class Describer:
    """An app makes the same few calls again and again, so each is masked and serialised once."""

    def __init__(self, scrub: Scrubber, record_arguments: bool, run_id: str | None) -> None:
        self._scrub = scrub
        self._record_arguments = record_arguments
        self._run = {"run": run_id} if run_id else {}
        self._known: dict[tuple[Any, ...], Described] = {}

    def call(self, call: Call, side: Side, session: str) -> Described:
        has_arguments = call.arguments not in _NOTHING
        key = (_ALL_BUT_THE_BODY(call), side, session, has_arguments, call.content not in _NOTHING)
        known = self._known.get(key) or self._remember(
            key, {"side": str(side), **self._call(call), "session": self._scrub.name(session), **self._run}
        )
        # Any other call's arguments may be a prompt: a model's, an agent's, or that of MCP sampling.
        if not (self._record_arguments and has_arguments and call.tool is not None):
            return known
        try:
            arguments = self._scrub.value(call.arguments)
        except TooLarge:
            return known
        fields = known.fields | {"arguments": arguments}
        fields["omitted"] = [name for name in fields["omitted"] if name != "arguments"]
        if arguments != call.arguments:
            fields["altered"] = [*fields.get("altered", ()), "arguments"]
        return _described(fields)

    def verdict(self, verdict: Verdict, policy_digest: str, enforced: bool) -> Described:
        key = (_ALL_OF_A_VERDICT(verdict), policy_digest, enforced)
        return self._known.get(key) or self._remember(
            key, self._verdict(verdict) | {"enforced": enforced, "policy": policy_digest}
        )

    def _remember(self, key: tuple[Any, ...], fields: Record) -> Described:
        described = _described(fields)
        if len(self._known) >= limits.CACHE_ENTRIES:
            self._known.clear()
        if len(str(key)) <= limits.TEXT_CHARS:
            self._known[key] = described
        return described

    def _call(self, call: Call) -> Record:
        fields: Record = {"protocol": str(call.protocol)}
        altered = []
        for names, scrub in ((_NAMES, self._scrub.name), (_URLS, self._scrub.url)):
            for name in names:
                text = getattr(call, name)
                if text or name in _ALWAYS:
                    fields[name] = text and scrub(text)
                    altered += [name] * (fields[name] != text)
        fields |= {
            "derived": str(call.effect),
            "basis": call.effect_source.value,
            "origin": call.origin.value,
        }
        if call.reaches:
            fields["reaches"] = [self._scrub.url(url) for url in call.reaches[: limits.LIST_ITEMS]]
            altered += ["reaches"] * (tuple(fields["reaches"]) != call.reaches)
        if call.uninspectable is not None:
            fields["blindness"] = call.uninspectable.value
        if call.claimed is not None:
            fields["claimed"] = str(call.claimed)
        if call.unlabeled:
            fields["unlabeled"] = True
        if altered:
            fields["altered"] = altered
        if omitted := [name for name in ("arguments", "content") if getattr(call, name) not in _NOTHING]:
            fields["omitted"] = omitted
        return fields

    def _verdict(self, verdict: Verdict) -> Record:
        fields = {
            "effect": str(verdict.effect),
            "decision": str(verdict.decision),
            "rule": self._scrub.name(verdict.rule),
            "reason": self._scrub.text(verdict.reason),
        }
        if verdict.remedy:
            fields["remedy"] = self._scrub.text(verdict.remedy)
        if verdict.approver:
            fields["approver"] = approver = self._scrub.person(verdict.approver)
            if verdict.reason == f"Approved by {verdict.approver}.":
                fields["reason"] = f"Approved by {approver}."
        return fields


def call_of(record: Record) -> Call:
    """The call that a decision record describes. `omitted` and `altered` name what is not as it was."""
    arguments = record.get("arguments", {} if record["tool"] is not None else None)
    return Call(
        protocol=record["protocol"],
        method=record["method"],
        effect=Effect[record["derived"].upper()],
        effect_source=EffectSource(record["basis"]),
        origin=Origin(record["origin"]),
        url=record["url"],
        http_method=record.get("http_method", ""),
        server=record.get("server", ""),
        tool=record["tool"],
        offered_as=record.get("offered_as", ""),
        arguments=arguments,
        content=arguments,
        reaches=tuple(record.get("reaches", ())),
        uninspectable=Uninspectable(record["blindness"]) if "blindness" in record else None,
        agent=record["agent"],
        caller=record.get("caller"),
        callee=record.get("callee"),
        model=record.get("model"),
        claimed=Effect[record["claimed"].upper()] if "claimed" in record else None,
        unlabeled=record.get("unlabeled", False),
    )
