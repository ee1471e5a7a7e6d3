"""Lay calls out in time, each under the one that led to it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from npamp_guard.evidence.chain import Record
from npamp_guard.evidence.conventions import operation_of


@dataclass(slots=True)
class Row:
    decision: Record  # the last, for a call that was held
    start_ms: float  # after the first call's start
    outcome: Record | None = None  # None while in flight
    depth: int = 0

    @property
    def name(self) -> str:
        return operation_of(self.decision).name

    @property
    def duration_ms(self) -> float | None:
        return self.outcome["duration_ms"] if self.outcome else None

    @property
    def first_chunk_ms(self) -> float | None:
        return self.outcome.get("first_chunk_ms") if self.outcome else None


def span_of(record: Record) -> tuple[str, str]:
    """What a decision and its outcome share."""
    return record["trace_id"], record["span_id"]


def waterfall(records: Iterable[Record]) -> list[Row]:
    """In the order to draw them. A call whose parent is not among them, such as the app's span, is a root."""
    rows: dict[tuple[str, str], Row] = {}
    for record in records:
        if record["kind"] == "decision":
            rows.setdefault(span_of(record), Row(record, _milliseconds(record))).decision = record
        elif record["kind"] == "outcome" and (row := rows.get(span_of(record))):
            row.outcome = record
            row.start_ms = min(row.start_ms, _milliseconds(record) - record["duration_ms"])
    origin = min((row.start_ms for row in rows.values()), default=0)
    children: defaultdict[tuple[str, str] | None, list[Row]] = defaultdict(list)
    placed = set()
    for span, row in rows.items():
        row.start_ms -= origin
        parent = (span[0], row.decision.get("parent_span_id", ""))
        children[parent if parent in rows else None].append(row)
    ordered = []
    # Every row is a last resort for a root, since an edited log can hold parents that form a ring.
    pending = [(row, 0) for row in (*reversed(rows.values()), *_latest_first(children[None]))]
    while pending:
        row, depth = pending.pop()
        if (span := span_of(row.decision)) not in placed:
            placed.add(span)
            row.depth = depth
            ordered.append(row)
            pending += [(child, depth + 1) for child in _latest_first(children[span])]
    return ordered


def _latest_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row.start_ms, reverse=True)


def _milliseconds(record: Record) -> float:
    return datetime.fromisoformat(record["time"]).timestamp() * 1000
