"""The Data Boundaries section: what may not leave, and what is taken out first."""

import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

from npamp_guard.core.calls import Call, Decision, Origin, Protocol, Severity
from npamp_guard.core.text import printable
from npamp_guard.policy.detectors import (
    DETECTED_CLASSES,
    DETECTORS,
    Detector,
    Finding,
    Scanner,
    Search,
    replaced,
)
from npamp_guard.policy.document.outline import Heading, Section
from npamp_guard.policy.document.values import Value, keys
from npamp_guard.policy.footprint import Unreadable
from npamp_guard.policy.masking import mask_secrets, shown, undisguised
from npamp_guard.policy.problems import Concern, Notice, Place, nearest, quoted
from npamp_guard.policy.sections.base import Case, Context, PolicySection
from npamp_guard.policy.sections.matching import MATCHED_FIELDS
from npamp_guard.policy.sections.rulings import Ruling, stricter
from npamp_guard.policy.tools import FILE_CAPABILITIES, SHELL
from npamp_guard.policy.urls import BadUrl, parse_url

_CLASSES = ("public", "internal", "confidential", *DETECTED_CLASSES)
_ALIASES = {"secrets": "secret", "credential": "credentials"}

_RECIPIENT_FIELD = re.compile(
    r"(?i)(to|cc|bcc|from|sender|reply_?to|recipients?|attendees?)(_?(email|address|number)e?s?)?"
)
_ADDRESS_DETECTORS = ("email_address", "phone_number")
_AUTHORIZATION = r"authorization|(x-)?(goog-)?api-key"
_AUTHORIZATION_FIELD = re.compile(_AUTHORIZATION, re.I)
_AUTHORIZATION_OPTION = re.compile(
    rf"""(-H|--header)[ =]?["']?({_AUTHORIZATION}): ?(\w+ )?\Z""".encode(), re.I
)
_AUTHORIZATION_PARAMETER = re.compile(rb"[?&](key|api[_-]?key|(access_)?token|sig|code)=\Z", re.I)
_GRANT = (
    r"client_secret|(client_)?assertion|(refresh|subject|actor)_token|password|code"  # RFC 6749, 7521, 8693
)
_GRANT_FIELD = re.compile(_GRANT)
_GRANT_PARAMETER = re.compile(rf"(\A(: )?|&)({_GRANT})=\Z".encode())

type _Path = tuple[str | int, ...]


@dataclass(frozen=True, slots=True)
class Redaction:
    content: Any
    notes: tuple[str, ...]  # "payment_card in messages[0].content"


@dataclass(frozen=True, slots=True)
class Departure:
    """What is leaving, and for where."""

    content: Any
    url: str = ""  # its query leaves too
    destinations: Sequence[str] = ()  # URLs that a credential in `content` could be meant for
    waived: frozenset[str] = frozenset()  # detectors and classes
    can_redact: bool = True
    signs_in: bool = False  # an OAuth token request, whose credentials are meant for `url`


@dataclass(frozen=True, slots=True)
class _Treatment:
    data_class: str
    place: Place
    how: str  # `deny`, `unlisted` or `redact`
    replacement: str | None = None


class Boundaries(PolicySection):
    heading = Heading(
        "Data Boundaries",
        keys("egressAllow egress_allow allow", "egressDeny egress_deny deny", "redact"),
        ("Egress",),
    )

    def __init__(self, section: Section, context: Context) -> None:
        self._waivers = context.waivers
        allowed = {_class_of(item): item.place for item in section.items("egressAllow")}
        self._denied = {_class_of(item): item.place for item in section.items("egressDeny")}
        self._redacted = dict(_read_redaction(item) for item in section.items("redact"))
        self._allowed = allowed
        self._treatments = {d: treatment for d in DETECTORS if (treatment := self._treatment_of(d))}
        self._scanner = Scanner(self._treatments)
        self.redacts = any(treatment.replacement is not None for treatment in self._treatments.values())

    def _treatment_of(self, detector: Detector) -> _Treatment | None:
        redacted = next((name for name in detector.classes if name in self._redacted), None)
        replacement = self._redacted[redacted][0] if redacted else None
        if denied := next((name for name in detector.classes if name in self._denied), None):
            return _Treatment(denied, self._denied[denied], "deny", replacement)
        if self._allowed and self._allowed.keys().isdisjoint(detector.classes):
            return _Treatment(detector.classes[0], min(self._allowed.values()), "unlisted", replacement)
        return _Treatment(redacted, self._redacted[redacted][1], "redact", replacement) if redacted else None

    def _suspects(self, content: Any, url: str = "") -> bool:
        """One pass over all the text. Most calls end here."""
        if isinstance(content, str):
            texts = [content]
        else:
            texts = []
            _gather([content], texts)
        if "?" in url or "%" in url:
            texts.append(url)
        return bool(self._scanner.suspects(": ".join(texts)))

    def reads(self, case: Case) -> Set[str]:
        if case.call.origin is Origin.SERVER:
            return {"origin"}
        return MATCHED_FIELDS | {"arguments", "content", "url", "http_method", "reaches"}

    def _departure(self, case: Case, content: object) -> Departure:
        call = case.call
        return Departure(
            content,
            call.url if call.http_method else "",
            case.destinations,
            self._waivers.detectors_for(case.facts),
            # The app runs a local tool with the arguments that the model gave. An MCP call comes past again.
            can_redact=call.origin is Origin.APP
            or bool(call.server and case.tool and case.tool.effect is None),
            signs_in=call.protocol == Protocol.HTTP and call.tool is None and is_token_request(content),
        )

    def judge(self, case: Case) -> Ruling | None:
        call = case.call
        if call.origin is Origin.SERVER or (call.origin is Origin.MODEL and _stays_on_the_machine(case)):
            return None
        content = call.arguments if call.origin is Origin.MODEL else call.content
        if not self._suspects(content, call.url if call.http_method else ""):
            return None
        departure = self._departure(case, content)
        inspection = _Inspection(self._scanner, self._treatments, departure)
        inspection.cleaned(departure.content, ())
        if "?" in departure.url or "%" in departure.url:
            inspection.text(
                departure.url[departure.url.find("/", len("https://")) :], ("the URL",), fixed=True
            )
        ruling = None
        for detector, path in inspection.leaks.items():
            ruling = stricter(ruling, _refusal(detector, self._treatments[detector], path, call))
        return ruling

    def redact(self, case: Case) -> Redaction | None:
        if not self._suspects(case.call.content):
            return None
        departure = self._departure(case, case.call.content)
        inspection = _Inspection(self._scanner, self._treatments, departure)
        try:
            content = inspection.cleaned(departure.content, ())
        except Unreadable:
            return None  # `judge` refuses such a call
        notes = (f"{detector.name} in {_field(path)}" for detector, path in inspection.removed)
        return Redaction(content, tuple(dict.fromkeys(notes))) if inspection.removed else None

    def notices(self) -> Iterator[Notice]:
        restricted = {name: place for name, (_, place) in self._redacted.items()} | self._denied
        for name, place in restricted.items():
            if name not in DETECTED_CLASSES:
                yield Notice(place, Concern.NOT_ENFORCED, f"no detector can recognise {quoted(name)} data")
            elif name in ("pii", "phi"):
                message = f"`{name}` is recognised by its identifiers only, not in names or free text"
                yield Notice(place, Concern.NOTE, message)
        for name in self._allowed.keys() & self._denied.keys():
            yield Notice(self._allowed[name], Concern.DEAD_RULE, f"{quoted(name)} is also denied, which wins")


class _Inspection:
    """A field by field look at one departure."""

    def __init__(
        self, scanner: Scanner, treatments: dict[Detector, _Treatment], departure: Departure
    ) -> None:
        self._scanner = scanner
        self._treatments = treatments
        self._departure = departure
        self._search = Search()
        self.leaks: dict[Detector, _Path] = {}
        self.removed: list[tuple[Detector, _Path]] = []

    def cleaned(self, value: Any, path: _Path) -> Any:
        if isinstance(value, dict):
            for key in value:
                self.text(key, (*path, "(a key)"), fixed=True)
            return {key: self.cleaned(member, (*path, key)) for key, member in value.items()}
        if isinstance(value, list):
            return [self.cleaned(item, (*path, at)) for at, item in enumerate(value)]
        if isinstance(value, str):
            return self.text(value, path)
        if isinstance(value, int) and (text := self.text(str(value), path)) != str(value):
            return text
        return value

    def text(self, text: str, path: _Path, *, fixed: bool = False) -> str:
        """`fixed` text cannot be rewritten, so whatever it holds is a leak."""
        key = next((step for step in reversed(path) if isinstance(step, str)), "")[-64:]
        suspects = self._scanner.suspects(f"{key}: {text}")  # the key may say what its value is
        if not suspects:
            return text
        label = f"{key}: ".encode("utf-8", "surrogatepass")
        data = label + text.encode("utf-8", "surrogatepass")
        redactions = []
        for finding in self._search.findings(data, suspects):
            if finding.start < len(label) or self._is_excused(finding, data, key):
                continue
            if (
                fixed
                or not self._departure.can_redact
                or self._treatments[finding.detector].replacement is None
            ):
                self.leaks.setdefault(finding.detector, path)
            else:
                redactions.append(finding)
                self.removed.append((finding.detector, path))
        if redactions:
            text = replaced(data, redactions, lambda d: self._treatments[d].replacement or "")[len(key) + 2 :]
        if None in suspects:
            self._in_disguise(undisguised(text), path, key)
        return text

    def _in_disguise(self, plain: str, path: _Path, key: str) -> None:
        data = plain.encode("utf-8", "surrogatepass")
        for finding in self._search.findings(data, self._scanner.suspects(plain)):
            if not self._is_excused(finding, data, key):
                self.leaks.setdefault(finding.detector, path)

    def _is_excused(self, finding: Finding, data: bytes, key: str) -> bool:
        detector = finding.detector
        if not self._departure.waived.isdisjoint((detector.name, *detector.classes)):
            return True
        if detector.name in _ADDRESS_DETECTORS:  # whom a message is for is not what it discloses
            return bool(_RECIPIENT_FIELD.fullmatch(key))
        if "credentials" not in detector.classes:
            return False
        before = data[max(finding.start - 64, 0) : finding.start]
        if key == "the URL" and _AUTHORIZATION_PARAMETER.search(before):
            return _are_issuers([self._departure.url], detector)
        if self._departure.signs_in and (_GRANT_FIELD.fullmatch(key) or _GRANT_PARAMETER.search(before)):
            return _are_issuers([self._departure.url], detector)
        is_header = _AUTHORIZATION_FIELD.fullmatch(key) or _AUTHORIZATION_OPTION.search(before)
        return bool(is_header) and _are_issuers(self._departure.destinations, detector)


def _stays_on_the_machine(case: Case) -> bool:
    if case.tool is None or case.footprint is None or case.call.server or case.footprint.unreadable:
        return False
    if case.tool.capability == SHELL:
        return not case.footprint.may_send
    return case.tool.capability in FILE_CAPABILITIES and not any(each.certain for each in case.footprint.urls)


def is_token_request(content: Any) -> bool:
    if isinstance(content, str):
        return content.startswith("grant_type=") or "&grant_type=" in content
    return isinstance(content, dict) and "grant_type" in content


def _are_issuers(urls: Sequence[str], detector: Detector) -> bool:
    """A credential on its way to its own server is no leak. One of no known issuer may be any server's."""
    try:
        hosts = ["." + parse_url(url).host for url in urls]
    except BadUrl:
        return False
    domains = tuple("." + issuer for issuer in detector.issuers)
    return bool(hosts) and (not domains or all(host.endswith(domains) for host in hosts))


def _gather(values: Any, texts: list[str]) -> None:
    for value in values:
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, dict):
            for key, member in value.items():
                texts.append(key)
                if isinstance(member, str):
                    texts.append(member)
                else:
                    _gather((member,), texts)
        elif isinstance(value, list):
            _gather(value, texts)
        elif isinstance(value, int):
            texts.append(str(value))


def _field(path: _Path) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else "." + mask_secrets(step[:200]) for step in path)
    return printable("".join(steps).removeprefix(".")) or "the body"


def _refusal(detector: Detector, treatment: _Treatment, path: _Path, call: Call) -> Ruling:
    reason = f"The {detector.name} detector found {treatment.data_class} data in {_field(path)}"
    reason += (
        ", where it cannot be redacted." if treatment.replacement is not None else ", which may not leave."
    )
    match = f"tool: {call.tool}" if call.tool else f'server: "{call.server.rpartition("@")[2]}"'
    waiver = shown(f"- {{match: {{{match}}}, detectors: [{detector.name}]}}")
    remedy = f"Leave it out, change {treatment.place}, or add {waiver} under `waivers: data:` in X-Effects."
    severity = Severity.MEDIUM
    if treatment.how == "deny":
        severity = Severity.CRITICAL if "credentials" in detector.classes else Severity.HIGH
    return Ruling(Decision.DENY, f"data.{treatment.data_class}", reason, remedy, severity)


def _class_of(item: Value) -> str:
    name = item.name().lower()
    name = _ALIASES.get(name, name)
    if name not in _CLASSES and (meant := nearest(name, _CLASSES, likeness=0.85)):
        raise item.error(f"unknown data class {quoted(name)}; did you mean `{meant}`?")
    return name


def _read_redaction(item: Value) -> tuple[str, tuple[str, Place]]:
    if not isinstance(item.content, dict):
        return _class_of(item), ("[REDACTED]", item.place)
    fields = item.fields(keys("type", "replacement"), required=("type",))
    given = fields.get("replacement")
    replacement = "[REDACTED]" if given is None else "" if given.content == "" else given.text()
    return _class_of(fields["type"]), (replacement, item.place)
