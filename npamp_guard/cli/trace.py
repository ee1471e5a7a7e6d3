from collections.abc import Iterable, Iterator
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from npamp_guard.cli.log_input import LogArgument, counted, log_path, reading
from npamp_guard.cli.options import ConfigOption
from npamp_guard.core.errors import InputError
from npamp_guard.core.text import printable
from npamp_guard.evidence import Record
from npamp_guard.evidence.limits import WATERFALL_CALLS
from npamp_guard.evidence.waterfall import Row, span_of, waterfall
from npamp_guard.evidence.wording import outcome_text, verdict_text

_WIDTH_OFF_A_TERMINAL = 130
_COLOURS = {"allow": "green", "deny": "red", "require_approval": "yellow"}


def command(
    log: LogArgument = None,
    config: ConfigOption = None,
    wanted: Annotated[
        str | None,
        typer.Option("--id", metavar="ID", help="A session, or the start of a run's or a trace's id."),
    ] = None,
) -> None:
    """Draw the latest run's calls as a waterfall, from the audit log."""
    path = log_path(log, config)
    with reading(path, "Reading", passes=1 if wanted else 2) as (reader, _):
        chosen = wanted or _latest(reader.records())
        rows = waterfall(_records_of(chosen, reader.records()))
    if not rows:
        raise InputError(f"{path} has no calls" + (f" of `{printable(wanted)}`" if wanted else " yet"))
    _draw(printable(chosen or "unnamed session"), rows)


def _latest(records: Iterable[Record]) -> str:
    latest = ""
    for record in records:
        if record["kind"] == "decision":
            latest = record.get("run") or record["session"]
    return latest


def _records_of(wanted: str, records: Iterable[Record]) -> Iterator[Record]:
    """Only the latest `WATERFALL_CALLS` calls are kept."""
    calls: dict[tuple[str, str], list[Record]] = {}
    for record in records:
        if record["kind"] == "outcome" and span_of(record) in calls:
            calls[span_of(record)].append(record)
        elif record["kind"] == "decision" and _belongs(record, wanted):
            calls.setdefault(span_of(record), []).append(record)
            if len(calls) > WATERFALL_CALLS:
                del calls[next(iter(calls))]
    for call in calls.values():
        yield from call


def _belongs(decision: Record, wanted: str) -> bool:
    ids = (decision.get("run", ""), decision["trace_id"])
    return decision["session"] == wanted or any(wanted and each.startswith(wanted) for each in ids)


def _draw(name: str, rows: list[Row]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH_OFF_A_TERMINAL
    total_ms = max(row.start_ms + (row.duration_ms or 0) for row in rows) or 1
    traces = {row.decision["trace_id"] for row in rows}
    in_trace = f"trace {printable(min(traces))}" if len(traces) == 1 else counted(len(traces), "trace")
    extent = "the latest " if len(rows) == WATERFALL_CALLS else ""
    console.print(Text(f"{name}: {extent}{counted(len(rows), 'span')} in {_time(total_ms)}, {in_trace}"))
    width = max(10, console.width // 4)
    table = Table(
        Column("call", overflow="fold"),
        Column("side", no_wrap=True),
        Column(f"0{_time(total_ms):>{width - 1}}", width=width, no_wrap=True),
        Column("took", justify="right", no_wrap=True),
        Column("result", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for row in rows:
        colour = _COLOURS[row.decision["decision"]]
        branch = "  " * (min(row.depth, 8) - 1) + "└ " if row.depth else ""
        table.add_row(
            Text(branch + printable(row.name, 60)),
            row.decision["side"],
            Text(_bar(row, total_ms / width, width), colour),
            "" if row.duration_ms is None else _time(row.duration_ms),
            Text(printable(_result(row)), "" if colour == "green" else colour),
        )
    console.print(table)


def _bar(row: Row, cell_ms: float, width: int) -> str:
    """Light until the first chunk of a streamed answer, and dotted where the end is not known."""
    start = min(int(row.start_ms / cell_ms), width - 1)
    if row.duration_ms is None:
        return " " * start + "·" * (width - start)
    length = max(1, min(round(row.duration_ms / cell_ms), width - start))
    waiting = min(round((row.first_chunk_ms or 0) / cell_ms), length - 1)
    return " " * start + "░" * waiting + "█" * (length - waiting)


def _result(row: Row) -> str:
    ending = outcome_text(row.outcome) if row.outcome else "not ended"
    if "approver" in row.decision:
        ending += f", answered by {row.decision['approver']}"
    if row.decision["decision"] == "allow":
        return ending
    verdict = f"{verdict_text(row.decision)} {row.decision['rule']}"
    return (
        verdict if ending.startswith("REFUSED") and "approver" not in row.decision else f"{verdict}; {ending}"
    )


def _time(milliseconds: float) -> str:
    return f"{milliseconds:.1f} ms" if milliseconds < 1000 else f"{milliseconds / 1000:.2f} s"
