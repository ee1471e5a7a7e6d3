"""One conversation, in the order in which the model read it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct, field

from npamp_guard.core.copying import replace
from npamp_guard.core.prompt import DENIED_PREFIX, Role
from npamp_guard.core.provenance import Provenance, Source
from npamp_guard.provenance import words
from npamp_guard.provenance.entries import Digested, Entry
from npamp_guard.provenance.limits import MAX_VALUE_CHARS


class Passage(NamedTuple):
    source: Source | None  # None for the model's own words
    text: Digested


class History(Struct):
    passages: list[Passage] = field(default_factory=list)
    inherited: list[Source] = field(default_factory=list)  # behind words that came from another conversation

    def provenance(self) -> Provenance:
        sources = (*(source for source, _ in self.passages if source is not None), *self.inherited)
        results = dict.fromkeys(each for each in sources if each.role in (Role.TOOL, Role.UNKNOWN))
        return Provenance(tuple(results), _Search(tuple(self.passages)))


class _Search:
    def __init__(self, passages: Sequence[Passage]) -> None:
        self._passages = passages

    def __call__(self, value: str) -> tuple[Source, ...]:
        if len(value) > MAX_VALUE_CHARS or not (wanted := words.of_value(value)):
            return ()
        folded, part = words.of_value(value.casefold()), words.as_a_part(value)
        found: dict[Source, None] = {}
        hints: dict[Source, None] = {}
        model_wrote_it = False
        for source, text in self._passages:
            if source is None:
                model_wrote_it = model_wrote_it or folded in text.words or wanted in text.words
            elif wanted not in text.words:
                if not model_wrote_it and source.role is not Role.UNKNOWN and part in text.parts:
                    hints.setdefault(source)
            elif not model_wrote_it or source.role in (Role.SYSTEM, Role.USER):
                found.setdefault(source)
            elif hints:
                found.setdefault(replace(source, confirms=tuple(hints)))
        return tuple(found)


def attributed(entries: Iterable[Entry]) -> Iterator[tuple[Entry, Source | None]]:
    """Each entry with its author. A result belongs to the call with its id; a refused call's is left out."""
    asked: dict[str, set[str]] = {}
    answered: set[str] = set()
    for entry in entries:
        role = entry.text.role
        if role is Role.MODEL:
            if entry.call_id in answered:  # models reuse ids
                answered.remove(entry.call_id)
                asked.pop(entry.call_id, None)
            if entry.call_id and entry.tool:
                asked.setdefault(entry.call_id, set()).add(entry.tool)
            yield entry, None
        elif role is not Role.TOOL:
            yield entry, Source(role)
        else:
            answered.add(entry.call_id)
            names = sorted(asked.get(entry.call_id) or [entry.tool])
            ran = [name for name in names if entry.hosted or not name.startswith(DENIED_PREFIX)]
            for name in ran:
                source = Source(Role.TOOL, name, call_id=entry.call_id)
                # A hosted tool's result comes mixed with what the model asked of it.
                yield entry, replace(source, untrusted=True) if entry.hosted or len(ran) > 1 else source
