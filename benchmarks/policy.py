"""What a decision costs. `python -m benchmarks.policy BARE_MICROSECONDS` runs it alone."""

import itertools
import json
import sys
import time
from statistics import median

from benchmarks.tables import print_table
from npamp_guard.calls import Basis, Call, Effect, Protocol
from npamp_guard.policy import Policy
from npamp_guard.policy.paths import Anchors

SERVER = "https://api0.example.com/mcp"
PROSE = "Meeting notes for 12 March: we agreed to ship order 58213 on Friday, and to review the plan. "


def policy_with(rules: int) -> Policy:
    """A quarter of the rules in each of four sections, and every detector. Odd tools have a condition."""
    numbers = range(rules // 4)
    effects = [
        {
            "match": {"tool": f"tool_{n}"},
            "decision": "allow",
            **({"when": "args.count < 100"} if n % 2 else {}),
        }
        for n in numbers
    ]
    sections = {
        "Capabilities": "allow:\n" + "".join(f"  - tool_{n}\n" for n in numbers),
        "Filesystem": "allow:\n" + "".join(f"  - read: /data/{n}/**\n" for n in numbers),
        "Network": "allow:\n" + "".join(f"  - https://api{n}.example.com/**\n" for n in numbers),
        "Data Boundaries": "egressDeny: [credentials, pci, pii, phi]\n",
        "X-Effects": f"```yaml\nread_only: deny\nrules: {json.dumps(effects)}\n```\n",
    }
    text = "".join(f"## {title}\n{body}\n" for title, body in sections.items())
    return Policy(text, "WARD.md", Anchors("/home/agent", "/workspace"))


def call_of(size: int, number: int, *, demanding: bool) -> Call:
    """A demanding call meets a condition, and has a path and a URL that no cache has seen."""
    arguments = {"count": 5, "text": f"{number} {PROSE * (size // len(PROSE))}"}
    if demanding:
        arguments |= {"path": f"/data/3/{number}.txt", "url": f"https://api7.example.com/{number}"}
    fields = {
        "url": SERVER,
        "http_method": "POST",
        "server": SERVER,
        "arguments": arguments,
        "content": arguments,
    }
    tool = f"tool_{number % 10 * 2 + demanding}"
    return Call(Protocol.MCP, "tools/call", Effect.READ_ONLY, Basis.HINTS, tool=tool, **fields)


def microseconds(policy: Policy, size: int, count: int, *, demanding: bool = False) -> float:
    rounds = []
    for start in range(0, 7 * count, count):
        calls = [call_of(size, number, demanding=demanding) for number in range(start, start + count)]
        began = time.process_time()
        assert all(policy.decide(call).allowed for call in calls)
        rounds.append((time.process_time() - began) / count * 1e6)
    return median(rounds)


def report(bare_microseconds: float) -> None:
    rows = []
    for rules, demanding in itertools.product((100, 1000), (False, True)):
        cost = microseconds(policy_with(rules), 1000, 2000, demanding=demanding)
        what = "1 KB with a path, a URL and a condition" if demanding else "1 KB of text"
        rows.append([what, f"{rules:,}", f"{cost:,.0f}", f"{cost / bare_microseconds:.1%}"])
    for size in 10, 100, 1000:
        rows.append(
            [f"{size:,} KB of text", 100, f"{microseconds(policy_with(100), size * 1000, 20):,.0f}", ""]
        )
    print_table(["A decision on", "Rules", "CPU µs", "Of bare mitmdump's call"], rows)


if __name__ == "__main__":
    report(float(sys.argv[1]))
