"""A `Call` and its `Verdict` as the fields of a record, and a record as a `Call` again."""

from enum import StrEnum
from operator import attrgetter
from typing import Any

from npamp_guard.calls import Basis, Blindness, Call, Effect, Origin, Protocol, Verdict
from npamp_guard.evidence import limits
from npamp_guard.evidence.chain import Record
from npamp_guard.evidence.scrub import Scrubber, TooLarge


class Outcome(StrEnum):
    OK = "ok"
    ERROR = "error"  # the server said so
    REFUSED = "refused"
    REFUSED_BY_PEER = "refused_by_peer"
    FAILED = "failed"  # the peer, the server or the way to them
    CANCELLED = "cancelled"
    RELEASED = "released"  # a tool call in a reply, handed to the app


_NAMES = ("agent", "method", "tool", "http_method", "caller", "callee", "model")
_URLS = ("url", "server")
_ALWAYS = ("agent", "method", "tool", "url")
_ALL_BUT_THE_BODY = attrgetter(
    *_NAMES, *_URLS, "protocol", "effect", "basis", "origin", "reaches", "blindness", "claimed", "unlabeled"
)
_ALL_OF_A_VERDICT = attrgetter("decision", "effect", "rule", "reason", "remedy", "approver")


class Describer:
    """An app makes the same few calls again and again, so each is scrubbed once. Never edit a result."""

    def __init__(self, scrub: Scrubber, record_arguments: bool) -> None:
        self._scrub = scrub
        self._record_arguments = record_arguments
        self._known: dict[tuple[Any, ...], Record] = {}

    def call(self, call: Call) -> Record:
        key = (_ALL_BUT_THE_BODY(call), _holds(call.arguments), _holds(call.content))
        fields = self._known.get(key) or self._remember(key, self._call(call))
        if not (self._record_arguments and _holds(call.arguments)):
            return fields
        try:
            arguments = self._scrub.value(call.arguments)
        except TooLarge:
            return fields
        fields = fields | {"arguments": arguments}
        fields["omitted"] = [name for name in fields["omitted"] if name != "arguments"]
        if arguments != call.arguments:
            fields["altered"] = [*fields.get("altered", ()), "arguments"]
        return fields

    def verdict(self, verdict: Verdict) -> Record:
        key = _ALL_OF_A_VERDICT(verdict)
        return self._known.get(key) or self._remember(key, self._verdict(verdict))

    def _remember(self, key: tuple[Any, ...], fields: Record) -> Record:
        if len(self._known) >= limits.CACHE_ENTRIES:
            self._known.clear()
        if len(str(key)) <= limits.TEXT_CHARS:
            self._known[key] = fields
        return fields

    def _call(self, call: Call) -> Record:
        fields: Record = {"protocol": call.protocol.value}
        altered = []
        for names, scrub in ((_NAMES, self._scrub.name), (_URLS, self._scrub.url)):
            for name in names:
                text = getattr(call, name)
                if text or name in _ALWAYS:
                    fields[name] = text and scrub(text)
                    altered += [name] * (fields[name] != text)
        fields |= {"derived": str(call.effect), "basis": call.basis.value, "origin": call.origin.value}
        if call.reaches:
            fields["reaches"] = [self._scrub.url(url) for url in call.reaches[: limits.LIST_ITEMS]]
            altered += ["reaches"] * (tuple(fields["reaches"]) != call.reaches)
        if call.blindness is not None:
            fields["blindness"] = call.blindness.value
        if call.claimed is not None:
            fields["claimed"] = str(call.claimed)
        if call.unlabeled:
            fields["unlabeled"] = True
        if altered:
            fields["altered"] = altered
        if omitted := [name for name in ("arguments", "content") if _holds(getattr(call, name))]:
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
            fields["approver"] = self._scrub.name(verdict.approver)
        return fields


def _holds(value: Any) -> bool:
    return bool(value) or isinstance(value, int | float)


def call_of(record: Record) -> Call:
    """The call that a decision record describes. `omitted` and `altered` name what is not as it was."""
    arguments = record.get("arguments", {} if record["tool"] is not None else None)
    return Call(
        protocol=Protocol(record["protocol"]),
        method=record["method"],
        effect=Effect[record["derived"].upper()],
        basis=Basis(record["basis"]),
        origin=Origin(record["origin"]),
        url=record["url"],
        http_method=record.get("http_method", ""),
        server=record.get("server", ""),
        tool=record["tool"],
        arguments=arguments,
        content=arguments,
        reaches=tuple(record.get("reaches", ())),
        blindness=Blindness(record["blindness"]) if "blindness" in record else None,
        agent=record["agent"],
        caller=record.get("caller"),
        callee=record.get("callee"),
        model=record.get("model"),
        claimed=Effect[record["claimed"].upper()] if "claimed" in record else None,
        unlabeled=record.get("unlabeled", False),
    )
