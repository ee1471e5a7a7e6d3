"""What a conversation has taken in, and which of it gave each of a call's values. No label is applied yet."""

import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any, Self

from msgspec import Struct, field
from msgspec.structs import asdict, astuple

from npamp_guard.core.calls import Effect
from npamp_guard.core.copying import replace
from npamp_guard.core.prompt import JsonPath, Role


class Source(Struct, frozen=True):
    """A system or user message, a tool's result, or history that the guard could not read."""

    role: Role
    tool: str = ""
    offered_as: str = ""
    protocol: str = ""
    servers: tuple[str, ...] = ()  # each one that may have run the tool; none for the app's own
    effect: Effect = Effect.DESTRUCTIVE  # the tool's, before any label
    untrusted: bool = False  # whatever the labels say
    private: bool = False  # likewise
    # The model took the value out of a longer word in one of these, and then this result gave it whole.
    confirms: tuple["Source", ...] = ()
    call_id: str = ""  # only says where it was, so two that differ in this alone are equal

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source) and astuple(self)[:-1] == astuple(other)[:-1]

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(astuple(self)[:-1])

    def as_json(self) -> dict[str, Any]:
        members = asdict(self) | {"effect": self.tool and str(self.effect)}
        members["confirms"] = [each.as_json() for each in self.confirms]
        return {name: value for name, value in members.items() if value}

    @classmethod
    def from_json(cls, members: dict[str, Any]) -> Self:
        source = cls(**members)
        effect = Effect[members.get("effect", "destructive").upper()]
        confirms = tuple(map(cls.from_json, members.get("confirms", ())))
        return replace(
            source, role=Role(source.role), servers=tuple(source.servers), effect=effect, confirms=confirms
        )


UNKNOWN_HISTORY = Source(Role.UNKNOWN)

type Search = Callable[[str], tuple[Source, ...]]


class Provenance(Struct, frozen=True, eq=False):
    seen: tuple[Source, ...]  # each kind of result once
    search: Search | None = None  # over the conversation, while the guard has it
    found: dict[str, tuple[Source, ...]] = field(default_factory=dict)  # its answers, by the value's digest
    outline: Any = None  # stands in for arguments that a log left out; see `provenance/recorded.py`

    def sources_of(self, text: str) -> tuple[Source, ...]:
        """Where the value occurs whole, less the results that came after the model had written it."""
        digest = value_digest(text)
        if digest not in self.found and self.search is not None:
            self.found[digest] = self.search(text)
        return self.found.get(digest, ())


def no_history() -> Provenance:
    return Provenance((UNKNOWN_HISTORY,))


def value_digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def as_text(value: Any) -> str:
    """A JSON scalar as it would stand in a message. Null is nothing."""
    if isinstance(value, str) or value is None:
        return value or ""
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, default=str)


def leaves(value: Any, path: JsonPath = ()) -> Iterator[tuple[JsonPath, Any]]:
    if isinstance(value, dict | list):
        for step, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(member, (*path, step))
    else:
        yield path, value


def path_text(path: JsonPath) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
