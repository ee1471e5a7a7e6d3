"""An app's habits as a commented WARD.md that allows them and nothing else."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from http import HTTPMethod
from typing import NamedTuple

from npamp_guard.core.calls import Effect, Uninspectable
from npamp_guard.rollout.habits import Habits, Kind
from npamp_guard.rollout.patterns import is_plain

_HEAD = """\
---
ward: "1.0"
name: Learnt policy
description: Allows what the app was seen to do, and nothing else.
---

# WARD.md

`npamp-guard learn` wrote this from {calls}, made between {first} and {last} UTC.
It allows whatever those calls did, good or bad, so read it before you enforce it.
"""
_WAIVER_KEYS = {Uninspectable.WEBSOCKET: "websockets", Uninspectable.MODEL_REPLIES: "model_replies"}


class _Group(NamedTuple):
    server: str
    protocol: str | None  # none for a tool, which a model may ask for on any API
    effect: Effect
    agent: str | None


def draft(habits: Habits) -> str:
    kinds: Counter[Kind] = Counter()
    for kind, count in habits.kinds.items():
        kinds[kind._replace(server=habits.addresses.final(kind.server))] += count
    when = (time[:16].replace("T", " ") for time in (habits.first, habits.last))
    parts = [_HEAD.format(calls=_calls(kinds.total()), first=next(when), last=next(when))]
    if habits.refused:
        parts.append(f"Left out, because they were refused at the time: {habits.refused:,}.\n")
    if habits.unwritable:
        parts.append(f"Left out, because no pattern can spell their names: {habits.unwritable:,}.\n")
    parts += [_section("Capabilities", _capabilities(kinds)), _section("X-Effects", _effects(habits, kinds))]
    if habits.without_arguments:
        parts.append(
            f"There are no Network and Filesystem sections, because the arguments of"
            f" {_calls(habits.without_arguments)}\nare not in the log, or cannot be followed."
            " To learn their URLs and paths, observe with `--record-arguments`.\n"
        )
    else:
        parts += [_section("Network", _network(habits)), _section("Filesystem", _filesystem(habits))]
    return "\n".join(parts)


def _section(title: str, lines: Iterable[str]) -> str:
    return "\n".join((f"## {title}", "", "```yaml", *lines, "```", ""))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _listed(key: str, items: list[str]) -> list[str]:
    return [f"{key}:", *(f"  {item}" for item in items)] if items else [f"{key}: []"]


def _calls(count: int) -> str:
    return f"{count:,} call{'s' * (count > 1)}"


def _capabilities(kinds: Counter[Kind]) -> Iterator[str]:
    tools: defaultdict[str, list[Kind]] = defaultdict(list)
    for kind in kinds:
        if kind.is_tool:
            tools[kind.name.casefold()].append(kind)
    allowed: list[str] = []
    held: list[str] = []
    for _, seen in sorted(tools.items()):
        worst = max(seen, key=lambda kind: (kind.effect, not kind.unlabelled))
        what = "unlabelled: nothing says what it does" if worst.unlabelled else worst.effect
        entry = f"- {_quoted(worst.name)}   # {what}; {_calls(sum(kinds[kind] for kind in seen))}"
        (held if worst.effect is Effect.DESTRUCTIVE else allowed).append(entry)
    yield from _listed("allow", allowed)
    if held:
        yield "# A person decides on each of these calls. To stop asking, move the tool to `allow` or `deny`."
    yield from _listed("requireApproval", held)
    yield "default: deny"


def _effects(habits: Habits, kinds: Counter[Kind]) -> Iterator[str]:
    yield "# A call that no rule matches is denied, so a new server or a tool that grows stricter is stopped."
    yield from (f"{effect}: deny" for effect in Effect)
    labels = {
        f"- {{match: {_match(_group(kind, None), [kind.name], with_effect=False)}, effect: {kind.effect}}}"
        for kind in kinds
        if kind.relabelled
    }
    if labels:
        yield from ("", "# Kept from the policy that was in force.", *_listed("labels", sorted(labels)))
    yield from ("", *_listed("rules", list(_rules(kinds))))
    if habits.unread:
        yield from ("", "# The guard cannot read this traffic. Take these out to refuse it.", "waivers:")
    for uninspectable, key in _WAIVER_KEYS.items():
        if urls := {habits.addresses.final(url) for kind, url in habits.unread if kind is uninspectable}:
            yield f"  {key}: [{', '.join(map(_quoted, sorted(urls)))}]"


def _group(kind: Kind, agent: str | None) -> _Group:
    return _Group(kind.server, None if kind.is_tool else kind.protocol, kind.effect, agent)


def _rules(kinds: Counter[Kind]) -> Iterator[str]:
    several_agents = len({kind.agent for kind in kinds}) > 1
    groups: defaultdict[_Group, Counter[str]] = defaultdict(Counter)
    for kind, count in kinds.items():
        agent = kind.agent if several_agents and is_plain(kind.agent) else None
        if kind.is_tool and kind.effect is Effect.DESTRUCTIVE:
            kind = kind._replace(server="")  # whoever approves a call sees its server
        groups[_group(kind, agent)][kind.name] += count
    ids: Counter[str] = Counter()
    for group, names in sorted(groups.items(), key=lambda item: str(item[0])):
        name = f"{group.protocol or 'tools'}-{group.effect}".replace("_", "-")
        ids[name] += 1
        asks = group.effect is Effect.DESTRUCTIVE and group.protocol is not None
        note = "; Capabilities asks a person" if group.effect is Effect.DESTRUCTIVE and not asks else ""
        yield f"- id: {name}{f'-{ids[name]}' * (ids[name] > 1)}   # {_calls(names.total())}{note}"
        yield f"  match: {_match(group, sorted(names))}"
        yield f"  decision: {'require_approval' if asks else 'allow'}"


def _match(group: _Group, names: list[str], *, with_effect: bool = True) -> str:
    fields = {
        "protocol": group.protocol,
        "method" if group.protocol else "tool": f"[{', '.join(map(_quoted, names))}]",
        "server": group.server and _quoted(group.server),
        "agent": group.agent and _quoted(group.agent),
        "effect": str(group.effect) if with_effect else None,
    }
    return "{" + ", ".join(f"{key}: {value}" for key, value in fields.items() if value) + "}"


def _network(habits: Habits) -> Iterator[str]:
    urls: defaultdict[str, set[str]] = defaultdict(set)
    for pattern, methods in habits.urls.items():
        urls[habits.addresses.final(pattern)] |= methods
    entries = []
    for pattern, methods in sorted(urls.items()):
        entries.append(f"- url: {_quoted(pattern)}")
        if methods <= set(HTTPMethod):  # WARD cannot name any other
            entries.append(f"  methods: [{', '.join(sorted(methods))}]")
    yield from (*_listed("allow", entries), "default: deny")


def _filesystem(habits: Habits) -> Iterator[str]:
    def portable(pattern: str) -> str:
        for folder, mark in ((habits.anchors.cwd, "."), (habits.anchors.home, "~")):
            if folder != "/" and (pattern + "/").startswith(folder + "/"):
                return mark + pattern[len(folder) :]
        return pattern

    entries = [
        f"- {operation}: {_quoted(portable(pattern))}"
        for operation, files in sorted(habits.files.items())
        for pattern in files.patterns()
    ]
    yield from (*_listed("allow", entries), "default: deny")
