"""What a decision costs. `python -m benchmarks.policy BARE_MICROSECONDS` runs it alone."""

import json
import sys
import time

from benchmarks.tables import print_table
from npamp_guard.calls import Basis, Call, Effect, Protocol
from npamp_guard.policy import Policy
from npamp_guard.policy.paths import Anchors

SERVER = "https://api0.example.com/mcp"
PROSE = "Meeting notes for 12 March: we agreed to ship order 58213 on Friday, and to review the plan. "


def policy_with(rules: int) -> Policy:
    """A quarter of the rules in each of four sections, and every detector."""
    numbers = range(rules // 4)
    effects = [
        {"match": {"tool": f"tool_{n}"}, "when": "args.count < 100", "decision": "allow"} for n in numbers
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


def microseconds(policy: Policy, size: int, count: int) -> float:
    """Every call has a path and a URL of its own, so that no cache answers for them."""
    text = (PROSE * (size // len(PROSE) + 1))[: size - 150]
    rounds = []
    for start in range(0, 5 * count, count):
        calls = []
        for n in range(start, start + count):
            arguments = {
                "path": f"/data/3/{n}.txt",
                "url": f"https://api7.example.com/{n}",
                "count": 5,
                "text": text,
            }
            where = {"url": SERVER, "http_method": "POST", "server": SERVER, "tool": f"tool_{n % 20}"}
            fields = {"arguments": arguments, "content": arguments, **where}
            calls.append(Call(Protocol.MCP, "tools/call", Effect.READ_ONLY, Basis.HINTS, **fields))
        began = time.process_time()
        assert all(policy.decide(call).allowed for call in calls)
        rounds.append((time.process_time() - began) / count * 1e6)
    return sorted(rounds)[2]


def report(bare_microseconds: float) -> None:
    rows = []
    for rules in 100, 1000:
        cost = microseconds(policy_with(rules), 1000, 2000)
        rows.append([f"1 KB, {rules:,} rules", f"{cost:,.0f}", f"{cost / bare_microseconds:.1%}"])
    for size in 100, 1000:
        rows.append(
            [f"{size:,} KB, 100 rules", f"{microseconds(policy_with(100), size * 1000, 20):,.0f}", ""]
        )
    print_table(["A decision on", "CPU µs", "Of bare mitmdump's call"], rows)


if __name__ == "__main__":
    report(float(sys.argv[1]))
