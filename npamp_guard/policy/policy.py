"""A loaded policy. A call takes the strictest ruling of all the sections."""

import hashlib
from collections.abc import Set
from dataclasses import dataclass

from npamp_guard.core.calls import Call, Decision, Effect, EffectSource, Origin, Protocol, Verdict
from npamp_guard.policy.arguments import trace_arguments
from npamp_guard.policy.document.outline import Section, Title, read_outline
from npamp_guard.policy.footprint import Footprint, Operation, Unreadable
from npamp_guard.policy.limits import MAX_NAME_CHARS, MAX_URL_CHARS
from npamp_guard.policy.paths import Anchors
from npamp_guard.policy.problems import Place
from npamp_guard.policy.sections import assurances, quantities
from npamp_guard.policy.sections.boundaries import Boundaries, Departure, Redaction, is_token_request
from npamp_guard.policy.sections.capabilities import Capabilities, Standing
from npamp_guard.policy.sections.effects import Effects
from npamp_guard.policy.sections.filesystem import Filesystem
from npamp_guard.policy.sections.incidents import read_incident_plan
from npamp_guard.policy.sections.matching import Facts
from npamp_guard.policy.sections.multi_agent import MultiAgent
from npamp_guard.policy.sections.network import Network
from npamp_guard.policy.sections.rulings import Ruling, stricter
from npamp_guard.policy.sections.waivers import Waivers
from npamp_guard.policy.tools import FILE_CAPABILITIES, HTTP, HTTP_METHOD_EFFECTS, SHELL, Tool, Toolbox
from npamp_guard.policy.urls import BadUrl, parse_url

_UNREMARKED = Standing()
_WARD_ALLOWS = Ruling(Decision.ALLOW, "ward", "No WARD section objects to this call.")
_TOO_LONG = Ruling(Decision.DENY, "policy.too_long", "A name or URL in the call is too long to be judged.")


@dataclass(slots=True)
class _Case:
    """What has been worked out about one call."""

    call: Call
    tool: Tool | None
    footprint: Footprint | None
    facts: Facts
    why_destructive: str


class Policy:
    def __init__(
        self,
        text: str,
        file: str,
        anchors: Anchors,
        *,
        own_paths: frozenset[str] = frozenset(),
        dry_run: bool = False,
    ) -> None:
        """`own_paths` are the policy file's. A `dry_run` attests nothing, so any Verification loads."""
        outline = read_outline(text, file)
        given = outline.sections

        def section(title: Title) -> Section:
            return given.get(title) or Section(Place(file, 1), {})

        extension = section(Title.EFFECTS)
        self.digest = "sha256:" + hashlib.sha256(text.encode()).hexdigest()
        self.agent = outline.agent
        self.sections = tuple(given)
        self.anchors = anchors
        self._own_paths = own_paths
        self.toolbox = Toolbox(extension.fields.get("tool_mappings"))
        self._effects = Effects(extension)
        self._waivers = Waivers(extension)
        self._filesystem = Filesystem(given[Title.FILESYSTEM], anchors) if Title.FILESYSTEM in given else None
        self._network = Network(given[Title.NETWORK]) if Title.NETWORK in given else None
        self._capabilities = Capabilities(given[Title.CAPABILITIES]) if Title.CAPABILITIES in given else None
        self._boundaries = Boundaries(given[Title.DATA]) if Title.DATA in given else None
        self._agents = (
            MultiAgent(given[Title.MULTI_AGENT], self.agent) if Title.MULTI_AGENT in given else None
        )
        self.hides_tools = (
            "hide_denied_tools" in extension.fields and extension.fields["hide_denied_tools"].flag()
        )
        self.limits = quantities.read_limits(
            section(Title.LIMITS),
            outline.spending,
            extension.items("rates"),
            lambda call: self._open(call).facts,
        )
        notices = outline.notices
        self.incident = read_incident_plan(section(Title.INCIDENTS), notices)
        must_verify = not dry_run and not self._waivers.verification
        notices += assurances.verification(section(Title.VERIFICATION), must_be_met=must_verify)
        notices += assurances.compliance(section(Title.COMPLIANCE))
        notices += assurances.threat_model(section(Title.THREATS))
        notices += quantities.notices(section(Title.LIMITS), outline.spending)
        for part in (
            self._effects,
            self._filesystem,
            self._network,
            self._capabilities,
            self._boundaries,
            self._agents,
        ):
            notices += part.notices() if part else ()
        self.warnings = tuple(sorted(set(notices)))

    def decide(self, call: Call) -> Verdict:
        """Pure. Content is judged as it will be once `redact` has been applied."""
        if _is_too_long(call):
            return _verdict(_TOO_LONG, Effect.DESTRUCTIVE)
        case = self._open(call, traced=True)
        return _verdict(self._rule_on(case), case.facts.effect)

    def dry_run(self, call: Call, *, ward_only: bool = False) -> Verdict:
        """The verdict on the first call of a session, limits included."""
        if _is_too_long(call):
            return self.decide(call)
        case = self._open(call, traced=not ward_only)
        if ward_only:
            case.footprint = self._trace(call, case.tool)
        ruling = (self._ward_objection(case) or _WARD_ALLOWS) if ward_only else self._rule_on(case)
        if ruling.decision is not Decision.DENY:
            services = len(set(map(_host, _destinations(case))))
            ruling = stricter(ruling, quantities.judge_first_call(self.limits, call, services)) or ruling
        return _verdict(ruling, case.facts.effect)

    def decide_partial(self, call: Call, lacks: Set[str]) -> tuple[Verdict, str | None]:
        """The verdict on a call that `lacks` some of its fields, and the one that could change it, if any."""
        verdict = self.decide(call)
        if not lacks or _is_too_long(call):
            return verdict, None
        case = self._open(call, traced=True)
        objection = self._ward_objection(case)
        if "url" in lacks and self._network and self._network.reads_queries:
            return verdict, "url"
        if objection and objection.decision is Decision.DENY:
            return verdict, None
        if "arguments" in lacks:
            varies = call.origin is Origin.MODEL and case.tool is not None and case.tool.effect_varies
            if varies or self._effects.reads_arguments(case.facts):
                return verdict, "arguments"
        if verdict.decision is Decision.DENY:
            return verdict, None  # the other sections only ever add objections
        if "arguments" in lacks and case.footprint and (self._filesystem or self._network):
            return verdict, "arguments"
        if self._boundaries and call.origin is not Origin.SERVER:
            return verdict, next((name for name in ("arguments", "content") if name in lacks), None)
        return verdict, None

    def footprint(self, call: Call) -> Footprint | None:
        """None for a call whose arguments name no paths or URLs that the policy would judge."""
        return self._open(call, traced=True).footprint

    def redact(self, call: Call) -> Redaction | None:
        boundaries = self._boundaries
        if not boundaries or not boundaries.redacts or call.origin is not Origin.APP or _is_too_long(call):
            return None
        if not boundaries.suspects(call.content):
            return None
        return boundaries.redact(self._departure(self._open(call, traced=True), call.content))

    def hides(self, call: Call) -> bool:
        if not self.hides_tools:
            return False
        if _is_too_long(call):
            return True
        case = self._open(call)
        standing = self._standing(case)
        if standing.objection and standing.objection.decision is Decision.DENY:
            return True
        return self._effects.always_denies(case.facts, named=standing.named)

    def _open(self, call: Call, *, traced: bool = False) -> _Case:
        tool = None if call.tool is None else self.toolbox.called(call.tool, call.arguments)
        effect = call.effect
        has_built_in_effect = tool is not None and tool.effect is not None and call.origin is Origin.MODEL
        footprint = self._trace(call, tool) if has_built_in_effect else None
        if tool and footprint:
            built_in = _built_in_effect(tool, footprint)
            effect = built_in if call.effect_source is EffectSource.UNLISTED else max(built_in, effect)
        facts = Facts.of(call, tool, effect)
        effect, why = self._effects.label(call, facts)
        if has_built_in_effect and call.effect_source is EffectSource.UNLISTED:
            why = ""
        if call.claimed is not None and call.claimed > effect:
            effect = call.claimed
        if call.unlabeled and effect is not Effect.READ_ONLY:
            effect = Effect.DESTRUCTIVE
        if traced and not has_built_in_effect:
            footprint = self._trace(call, tool, may_write=effect is not Effect.READ_ONLY)
        return _Case(
            call, tool, footprint, facts if effect is facts.effect else Facts.of(call, tool, effect), why
        )

    def _trace(self, call: Call, tool: Tool | None, *, may_write: bool = False) -> Footprint | None:
        names_a_resource = call.protocol is Protocol.MCP and call.method in (
            "resources/read",
            "resources/subscribe",
        )
        if tool is None and not names_a_resource:
            return None
        footprint = Footprint(self.anchors)
        try:
            if tool:
                trace_arguments(tool, call.arguments, footprint, may_write=may_write)
            elif isinstance(call.arguments, dict):
                uris = {"uri": [uri for key, uri in call.arguments.items() if key.casefold() == "uri"]}
                trace_arguments(Tool(call.method, call.method), uris, footprint)
        except Unreadable as problem:
            footprint.unreadable = str(problem)
        return footprint

    def _standing(self, case: _Case) -> Standing:
        if self._capabilities is None or case.tool is None:
            return _UNREMARKED
        return self._capabilities.standing(case.call.tool or "", case.tool.name, case.tool.capability)

    def _rule_on(self, case: _Case) -> Ruling:
        call = case.call
        objection = self._ward_objection(case)
        if call.uninspectable:
            objection = stricter(objection, self._waivers.judge(call))
        if call.unlabeled and case.facts.effect is Effect.DESTRUCTIVE:
            objection = stricter(objection, self._effects.judge_missing_label())
        ruling = self._effects.judge(call, case.facts, case.why_destructive, named=self._standing(case).named)
        return stricter(objection, ruling) or ruling

    def _ward_objection(self, case: _Case) -> Ruling | None:
        call = case.call
        ruling = self._standing(case).objection
        if self._agents:
            ruling = stricter(ruling, self._agents.judge(call))
        if self._network:
            if call.http_method and not call.url.startswith("stdio:"):
                ruling = stricter(ruling, self._network.judge(call.url, call.http_method))
            for url in call.reaches:
                ruling = stricter(ruling, self._network.judge(url, "POST"))
        try:
            if case.footprint:
                ruling = stricter(ruling, self._judge_footprint(case.footprint))
            if self._boundaries and call.origin is not Origin.SERVER:
                ruling = stricter(ruling, self._judge_data(case, self._boundaries))
        except Unreadable as problem:
            return stricter(ruling, _unreadable(str(problem)))
        return ruling

    def _judge_footprint(self, footprint: Footprint) -> Ruling | None:
        ruling = self._filesystem.judge(footprint.files) if self._filesystem and footprint.files else None
        if self._network:
            for access in footprint.urls:
                if ruling and ruling.decision is Decision.DENY:
                    break
                ruling = stricter(ruling, self._network.judge(*access))
        if footprint.unreadable and (self._filesystem or self._network):
            ruling = stricter(ruling, _unreadable(footprint.unreadable))
        for file in footprint.files:
            changes_policy = file.path in self._own_paths and file.operation in (
                Operation.WRITE,
                Operation.DELETE,
            )
            if changes_policy and not (self._filesystem and self._filesystem.allows_by_name(file)):
                reason = "The call would change the policy itself, which needs a person's approval."
                remedy = (
                    f"To stop asking, allow `{file.operation}` for that exact path in the Filesystem section."
                )
                return stricter(
                    ruling, Ruling(Decision.REQUIRE_APPROVAL, "filesystem.policy_file", reason, remedy)
                )
        return ruling

    def _judge_data(self, case: _Case, boundaries: Boundaries) -> Ruling | None:
        call = case.call
        content = call.content
        if call.origin is Origin.MODEL:
            content = call.arguments
            if _stays_on_the_machine(case):
                return None
        if not boundaries.suspects(content, call.url if call.http_method else ""):
            return None
        return boundaries.judge(self._departure(case, content), call)

    def _departure(self, case: _Case, content: object) -> Departure:
        call = case.call
        return Departure(
            content,
            call.url if call.http_method else "",
            _destinations(case),
            self._waivers.detectors_for(case.facts),
            # The app runs a local tool with the arguments that the model gave. An MCP call comes past again.
            can_redact=call.origin is Origin.APP
            or bool(call.server and case.tool and case.tool.effect is None),
            signs_in=call.protocol is Protocol.HTTP and call.tool is None and is_token_request(content),
        )


def _is_too_long(call: Call) -> bool:
    names = max(len(call.tool or ""), len(call.method), len(call.agent))
    return names > MAX_NAME_CHARS or len(call.server) > MAX_URL_CHARS


def _built_in_effect(tool: Tool, footprint: Footprint) -> Effect:
    methods = [access.method for access in footprint.urls] if tool.capability == HTTP else []
    effects = [HTTP_METHOD_EFFECTS.get(method, Effect.DESTRUCTIVE) for method in methods]
    return max([tool.effect or Effect.READ_ONLY, *effects])


def _stays_on_the_machine(case: _Case) -> bool:
    if case.tool is None or case.footprint is None or case.call.server or case.footprint.unreadable:
        return False
    if case.tool.capability == SHELL:
        return not case.footprint.may_send
    return case.tool.capability in FILE_CAPABILITIES and not any(each.certain for each in case.footprint.urls)


def _destinations(case: _Case) -> list[str]:
    urls = case.footprint.urls if case.footprint else []
    return [*case.call.reaches, *(access.url for access in urls if access.certain)]


def _host(url: str) -> str:
    try:
        return parse_url(url).host
    except BadUrl:
        return url


def _unreadable(why: str) -> Ruling:
    reason = f"The call cannot be checked against the policy, because {why}."
    return Ruling(Decision.DENY, "policy.unreadable", reason, "Write it more simply, or in several calls.")


def _verdict(ruling: Ruling, effect: Effect) -> Verdict:
    return Verdict(ruling.decision, effect, ruling.rule, ruling.reason, ruling.remedy, ruling.severity)
