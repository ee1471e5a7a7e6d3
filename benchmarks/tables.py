from collections.abc import Iterable, Sequence
from statistics import quantiles


def with_quartiles(values: Iterable[float], form: str = ".2f") -> str:
    low, median, high = (format(each, form) for each in quantiles(values))
    return f"{median} ({low} to {high})"


def print_table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in (heads, *rows)]
    print(lines[0], "|---" * len(heads) + "|", *lines[1:], "", sep="\n", flush=True)
