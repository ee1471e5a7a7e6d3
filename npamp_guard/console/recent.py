"""The latest audit records of this process, kept for the page."""

import itertools
from collections import deque
from typing import Any

from npamp_guard.console.limits import MAX_RECORDS, MAX_WATERFALL_ROWS
from npamp_guard.evidence import Record
from npamp_guard.evidence.waterfall import span_of, waterfall


class Recent:
    def __init__(self) -> None:
        self._records: deque[Record] = deque(maxlen=MAX_RECORDS)
        self.count = 0  # ever added: the page's cursor

    def add(self, record: Record) -> None:
        if record["kind"] in ("decision", "outcome"):
            if "arguments" in record:  # the one part that may be large
                record = {name: value for name, value in record.items() if name != "arguments"}
            self._records.append(record)
            self.count += 1

    def after(self, cursor: int) -> list[Record]:
        return list(itertools.islice(self._records, max(0, len(self._records) - (self.count - cursor)), None))

    def waterfall(self, run: str) -> list[dict[str, Any]]:
        """The latest calls of one run or, under `serve`, of one session."""
        decisions = (record for record in self._records if record["kind"] == "decision")
        spans = dict.fromkeys(span_of(d) for d in decisions if (d.get("run") or d["session"]) == run)
        wanted = set(list(spans)[-MAX_WATERFALL_ROWS:])
        return [
            {
                "name": row.name,
                "depth": row.depth,
                "side": row.decision["side"],
                "decision": row.decision["decision"],
                "outcome": row.outcome and row.outcome["outcome"],
                "start_ms": row.start_ms,
                "duration_ms": row.duration_ms,
                "first_chunk_ms": row.first_chunk_ms,
            }
            for row in waterfall(record for record in self._records if span_of(record) in wanted)
        ]
