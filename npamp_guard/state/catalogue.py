"""The tools that each MCP server has listed, pinned as they were when first seen."""

import asyncio
import difflib
import functools
import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from npamp_guard.core.calls import Effect, EffectSource
from npamp_guard.core.text import printable
from npamp_guard.state import limits
from npamp_guard.state.pins import Definition, Pin
from npamp_guard.state.store import Cell, StateUnavailable, Store, key

log = logging.getLogger(__name__)

# Three kinds of table, always written together. Server and tool names are fields as JSON strings.
_SERVERS = key("servers")  # server → how many tools it has


def _pins_of(server: str) -> str:
    return key("pins", server)  # tool → its Pin


def _effects_of(name: str) -> str:
    return key("effects", name)  # server → "EFFECT BASIS": all that a call needs


@dataclass(frozen=True, slots=True)
class KnownTool:
    server: str
    name: str
    effect: Effect
    effect_source: EffectSource


@dataclass(frozen=True, slots=True)
class ShownTool:
    """A pinned tool as an operator sees it."""

    server: str
    name: str
    effect: str
    basis: str
    change: str | None  # the id to accept it by
    difference: list[str]


@dataclass(frozen=True, slots=True)
class PinnedTool:
    server: str
    name: str
    pin: Pin

    @property
    def change_id(self) -> str | None:
        """Names this very change, so that accepting it cannot accept a later one."""
        if self.pin.changed is None:
            return None
        return hashlib.sha256(key(self.server, self.name, self.pin.dumps()).encode()).hexdigest()[:20]

    def shown(self, mask: Callable[[Any], Any]) -> ShownTool:
        difference = [line[0] + mask(line[1:]) for line in self._difference()]
        effect, effect_source = str(self.pin.effect), self.pin.effect_source.value
        return ShownTool(
            mask(self.server), mask(self.name), effect, effect_source, self.change_id, difference
        )

    def _difference(self) -> list[str]:
        """A unified diff in ASCII, so that invisible characters show as escapes."""
        if self.pin.changed is None:
            return []
        before, after = _lines(self.pin.accepted), _lines(self.pin.changed)
        lines = list(difflib.unified_diff(before, after, "pinned", "listed", lineterm=""))
        if self.pin.changed.is_cut:
            lines.append(f"! Only the first {limits.MAX_DEFINITION_CHARS} characters are compared here.")
        if self.pin.changed_back:
            lines.append(
                "! The server has since listed the pinned definition again. Accepting keeps that one."
            )
        return lines


def _lines(definition: Definition) -> list[str]:
    if definition.is_cut:
        return definition.text.replace(', "', ',\n"').splitlines()
    return json.dumps(json.loads(definition.text), indent=2).splitlines()


@functools.lru_cache(maxsize=1024)
def _effect_cell(server: str, name: str) -> Cell:
    return _effects_of(name), json.dumps(server)


@functools.lru_cache(maxsize=1024)
def _known(server: str, name: str, summary: str) -> KnownTool:
    effect, effect_source = summary.split()
    return KnownTool(server, name, Effect(int(effect)), EffectSource(effect_source))


def _cells(server: str, name: str, pin: Pin | None) -> dict[Cell, str | None]:
    return {
        (_pins_of(server), json.dumps(name)): pin.dumps() if pin else None,
        _effect_cell(server, name): f"{pin.effect.value} {pin.effect_source}" if pin else None,
    }


def _definitions(tools: Iterable[Any]) -> dict[str, Definition]:
    entries = defaultdict(list)
    for tool in tools:
        name = tool.get("name") if isinstance(tool, dict) else None
        if isinstance(name, str) and len(name) <= limits.MAX_NAME_CHARS:
            entries[name].append(tool)
    return {name: Definition.of(same_name) for name, same_name in entries.items()}


class Catalogue:
    """Every lookup asks the store, so what one process learns holds for the next call on any other."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def lookup(self, server: str, name: str) -> KnownTool | None:
        if len(name) > limits.MAX_NAME_CHARS or len(server) > limits.MAX_SERVER_CHARS:
            return None
        table, field = _effect_cell(server, name)
        summary = (await self._store.read(table, (field,))).get(field)
        return None if summary is None else _known(server, name, summary)

    async def named(self, name: str) -> list[KnownTool]:
        found = await self._store.read(_effects_of(name))
        return [_known(json.loads(server), name, summary) for server, summary in sorted(found.items())]

    async def observe(self, server: str, tools: list[Any]) -> None:
        """Take in one page of `tools/list`. What passes a limit is left out, and so stays destructive."""
        definitions = _definitions(tools)
        if not definitions or len(server) > limits.MAX_SERVER_CHARS:
            return
        for _ in range(limits.SWAP_ATTEMPTS):
            if await self._try_to_record(server, definitions):
                return
        raise StateUnavailable("the tool catalogue is being changed too often to record a list")

    async def _try_to_record(self, server: str, definitions: dict[str, Definition]) -> bool:
        field = json.dumps(server)
        count = (await self._store.read(_SERVERS, (field,))).get(field)
        stored = await self._store.read(_pins_of(server), [json.dumps(name) for name in definitions])
        is_full = count is None and len(await self._store.read(_SERVERS)) >= limits.MAX_SERVERS
        total = int(count or 0)
        expected: dict[Cell, str | None] = {(_SERVERS, field): count}
        values: dict[Cell, str | None] = {}
        changed, left_out = [], 0
        for name, seen in definitions.items():
            text = stored.get(json.dumps(name))
            if text is not None:
                before = Pin.loads(text)
                if (pin := before.after_seeing(seen)) == before:
                    continue
                if pin.changed and not before.changed:
                    changed.append(name)
            elif is_full or total >= limits.MAX_TOOLS_PER_SERVER:
                left_out += 1
                continue
            else:
                pin, total = Pin(seen), total + 1
            expected[_pins_of(server), json.dumps(name)] = text
            values |= _cells(server, name, pin)
        if values and not await self._store.swap(expected, values | {(_SERVERS, field): str(total)}):
            return False
        if changed:
            log.warning(
                "Tools of %s changed, and are destructive until accepted with `npamp-guard tools`: %s",
                printable(server),
                printable(", ".join(changed)),
            )
        if left_out:
            log.warning(
                "The catalogue is full, so %d tools of %s stay destructive; see `npamp-guard tools forget`",
                left_out,
                printable(server),
            )
        return True

    async def inventory(self) -> list[PinnedTool]:
        tools = []
        for server in sorted(map(json.loads, await self._store.read(_SERVERS))):
            for name, text in sorted((await self._store.read(_pins_of(server))).items()):
                tools.append(PinnedTool(server, json.loads(name), Pin.loads(text)))
            await asyncio.sleep(0)  # SQLite never yields, and calls must go on while a console looks
        return tools

    async def accept(self, change_id: str) -> PinnedTool | None:
        """Pin the change with this id and return the tool as it now is. None if no such change waits."""
        for tool in await self.inventory():
            if tool.change_id == change_id:
                accepted = PinnedTool(tool.server, tool.name, tool.pin.once_accepted())
                before, after = (_cells(tool.server, tool.name, each.pin) for each in (tool, accepted))
                return accepted if await self._store.swap(before, after) else None
        return None

    async def forget(self, server: str) -> int:
        """Drop a server's pins, and return how many there were."""
        counter = (_SERVERS, json.dumps(server))
        for _ in range(limits.SWAP_ATTEMPTS):
            names = await self._store.read(_pins_of(server))
            values: dict[Cell, str | None] = {counter: None}
            for name in names:
                values |= _cells(server, json.loads(name), None)
            if not names or await self._store.swap({counter: str(len(names))}, values):
                return len(names)
        raise StateUnavailable("the tool catalogue is being changed too often to forget a server")
