"""Rule 8: one call counts once and is approved once, however often it is seen.

Whoever knows that a call will be seen again leaves a pass for it, and the next sighting of exactly
that call takes it. A pass works once, so a second, identical call finds none.
"""

import hashlib
import json
from dataclasses import asdict, dataclass

from npamp_guard.core.calls import Call, Origin, Protocol, Side
from npamp_guard.state import Store, key

RECEIPT_SECONDS = 600.0


@dataclass(frozen=True, slots=True)
class Receipt:
    counted: list[str]  # the tallies that already hold this call
    approver: str | None


def _fingerprint(call: Call) -> str:
    what: list[object]
    if call.tool is not None:  # the same in a model's reply and as MCP
        what = [call.tool, {} if call.arguments is None else call.arguments]
    elif call.protocol is Protocol.MCP:
        what = [call.method, _without_round(call.arguments)]
    else:
        what = [call.protocol, call.method, call.url, call.arguments, call.content]
    return hashlib.sha256(json.dumps([call.agent, what], sort_keys=True).encode()).hexdigest()


def _without_round(params: object) -> object:
    if not isinstance(params, dict):
        return params
    return {k: v for k, v in params.items() if k not in ("_meta", "requestState", "inputResponses")}


def _queue(call: Call, side: Side, by: Side, session: str) -> str:
    # A model's reply does not say which server the app will send the call to.
    server = "" if call.origin is Origin.MODEL else call.server
    if by is side:
        return _own_queue(side, session, server, _fingerprint(call))
    # The two sides name a session differently, and see the call in the same form.
    return key("across", side, call.origin, server, _fingerprint(call))


def _own_queue(side: Side, session: str, server: str, fingerprint: str) -> str:
    return key("again", side, session, server, fingerprint)


class Receipts:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def leave(self, pass_: Receipt, call: Call, side: Side, by: Side, session: str) -> None:
        await self._store.push(_queue(call, side, by, session), json.dumps(asdict(pass_)), RECEIPT_SECONDS)

    async def withdraw(self, call: Call, side: Side, by: Side, session: str) -> None:
        await self._store.pop(_queue(call, side, by, session))

    async def take_own(self, call: Call, side: Side, session: str) -> Receipt | None:
        """Only an MCP request repeats what this side has seen: a model's reply is always a new call."""
        if call.protocol is not Protocol.MCP or call.origin is not Origin.APP:
            return None
        fingerprint = _fingerprint(call)
        return await self._take(
            *(_own_queue(side, session, server, fingerprint) for server in (call.server, ""))
        )

    async def take_from_other_side(self, call: Call, side: Side) -> Receipt | None:
        other = Side.INGRESS if side is Side.EGRESS else Side.EGRESS
        return await self._take(_queue(call, side, other, ""))

    async def _take(self, *queues: str) -> Receipt | None:
        stored = await self._store.pop(*queues)
        return None if stored is None else Receipt(**json.loads(stored))
