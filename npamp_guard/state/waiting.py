"""The calls that wait for a person, where every replica, console and command can see and answer them.

An answer releases nothing by itself. Only the process that holds the call reads it, so an answer can
neither outlive that process nor be used for another call.
"""

import getpass
import json
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from npamp_guard.state.limits import LEASE_SECONDS
from npamp_guard.state.store import Store, key

_CALLS = key("held")  # id → HeldCall
_ANSWERS = key("answers")  # id → Answer, or _UNANSWERED
_UNANSWERED = ""
_LITTER_SECONDS = 60  # past its deadline, after which a dead guard's entry is removed


@dataclass(frozen=True, slots=True)
class HeldCall:
    id: str
    holder: str  # the process; it is alive while its lease is
    since: float
    deadline: float
    side: str
    origin: str
    agent: str
    protocol: str
    method: str
    tool: str | None
    server: str
    effect: str
    rule: str
    reason: str
    arguments: str  # indented JSON, with secrets masked
    omitted: int  # characters cut from the end of `arguments`


@dataclass(frozen=True, slots=True)
class Answer:
    approved: bool
    by: str


def operator_name(through: str) -> str:
    """The account that this process runs as, and what it answers through."""
    try:
        return f"{getpass.getuser()} ({through})"
    except (KeyError, OSError):
        return f"uid {os.getuid()} ({through})"


class WaitingRoom:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def renew_lease(self, holder: str) -> None:
        await self._store.put_note(key("holder", holder), "alive", LEASE_SECONDS)

    async def enter(self, call: HeldCall) -> None:
        await self.renew_lease(call.holder)
        await self._store.swap(
            {}, {(_CALLS, call.id): json.dumps(asdict(call)), (_ANSWERS, call.id): _UNANSWERED}
        )

    async def leave(self, ids: Sequence[str]) -> None:
        await self._store.swap({}, {(table, id_): None for id_ in ids for table in (_CALLS, _ANSWERS)})

    async def answers(self, ids: Sequence[str]) -> dict[str, Answer]:
        found = await self._store.read(_ANSWERS, ids)
        return {id_: Answer(**json.loads(text)) for id_, text in found.items() if text != _UNANSWERED}

    async def waiting(self) -> list[HeldCall]:
        """The unanswered calls of guards that are alive, oldest first."""
        return await self._still_waiting(await self._store.read(_CALLS))

    async def answer(self, id_: str, answer: Answer) -> HeldCall | None:
        """Return the call that this answers. None if it is not waiting, or another answer came first."""
        if not id_.isascii():
            return None
        for call in await self._still_waiting(await self._store.read(_CALLS, [id_])):
            cell = (_ANSWERS, id_)
            if await self._store.swap({cell: _UNANSWERED}, {cell: json.dumps(asdict(answer))}):
                return call
        return None

    async def _still_waiting(self, stored: dict[str, str]) -> list[HeldCall]:
        calls = sorted(
            (HeldCall(**json.loads(text)) for text in stored.values()), key=lambda call: call.since
        )
        leases = await self._store.get_notes([key("holder", call.holder) for call in calls])
        long_ago = time.time() - _LITTER_SECONDS
        if litter := [call.id for call in calls if call.deadline < long_ago]:
            await self.leave(litter)
        answers = await self._store.read(_ANSWERS, list(stored))  # absent for a call that has left since
        return [
            call
            for call, lease in zip(calls, leases, strict=True)
            if lease and answers.get(call.id) == _UNANSWERED
        ]
