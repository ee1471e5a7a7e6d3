"""What a guard tells its terminal about calls: a line for those of interest, and a summary at the end."""

import sys
from collections import Counter
from pathlib import Path

from npamp_guard.core.calls import REFERRED
from npamp_guard.core.text import printable
from npamp_guard.evidence import Record

MAX_LINES = 50  # of refusals, unless every call was asked for


def _say(text: str) -> None:
    print(f"npamp-guard: {text}", file=sys.stderr, flush=True)


def _subject(record: Record) -> str:
    return printable(f"{record['protocol']} {record['tool'] or record['method']}", 80)


def print_decision(record: Record) -> None:
    if record["kind"] != "decision":
        return
    line = f"{record['side']} {_wording(record)} {_subject(record)} ({record['effect']})"
    _say(
        line
        if record["decision"] == "allow"
        else f"{line}: {printable(record['reason'], 300)} [{printable(record['rule'])}]"
    )


def _wording(record: Record) -> str:
    if not record["enforced"]:
        return {"allow": "allowed", "deny": "would refuse", "require_approval": "would hold"}[
            record["decision"]
        ]
    return {"allow": "allowed", "deny": "refused", "require_approval": "holds"}[record["decision"]]


class Tally:
    """Counts each call once, though both sides of this process record it."""

    def __init__(self, *, verbose: bool) -> None:
        self._verbose = verbose
        self._counts: Counter[str] = Counter()
        self._lines = 0

    def __call__(self, record: Record) -> None:
        if record["kind"] == "outcome" and record["side"] == "ingress":
            if record["outcome"] == "refused_by_peer":
                self._counts.update(allowed=-1, refused=1)
            elif record["outcome"] == "failed":
                self._counts["failed"] += 1
        elif record["kind"] == "decision" and record["rule"] != REFERRED:  # such a call comes again
            self._count(record)

    def _count(self, record: Record) -> None:
        wording = _wording(record)
        # What the egress stops in a reply never reaches the ingress.
        stopped_inbound = wording == "refused" and record.get("origin", "app") != "app"
        if record["side"] == "ingress" or stopped_inbound:
            self._counts[wording] += 1
        elif wording.startswith("would") and not self._verbose:
            return
        if self._verbose or (wording != "allowed" and self._lines < MAX_LINES):
            self._lines += 1
            print_decision(record)

    def summarise(self, audit: Path) -> None:
        counts = self._counts
        would = counts["would refuse"] + counts["would hold"]
        total = counts["allowed"] + counts["refused"] + would
        if not total:
            _say(
                "warning: no traffic came through the guard. If the app made HTTP calls, its client ignores "
                "the proxy variables, and those calls were NOT guarded."
            )
            return
        parts = [f"{counts['allowed']} allowed", f"{counts['refused']} refused"]
        parts += [f"{would} forwarded that the policy would have stopped"] if would else []
        failed = f" ({counts['failed']} failed on the way)" if counts["failed"] else ""
        shown = audit.relative_to(Path.cwd()) if audit.is_relative_to(Path.cwd()) else audit
        _say(f"{total} call{'s' * (total != 1)}: {', '.join(parts)}{failed}. Audit log: {shown}")
