"""What an MCP server says: its replies close cases, its lists fill the catalogue, its requests are judged."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from mcp_types import INTERNAL_ERROR

from npamp_guard.core.calls import Call, Effect, EffectSource, Origin, Protocol, Side, Verdict
from npamp_guard.engine.judge import CallState, Judge
from npamp_guard.engine.listing import Listings
from npamp_guard.engine.trace_context import TraceContext
from npamp_guard.evidence import Outcome
from npamp_guard.formats import sse, strict_json
from npamp_guard.formats.strict_json import Ambiguous, NotJson
from npamp_guard.protocols import jsonrpc, mcp
from npamp_guard.protocols.jsonrpc import REFUSED, Id, Message

_MESSAGE_KEYS = frozenset(("jsonrpc", "id", "method", "params", "result", "error"))
_RESULT_KEYS = frozenset(("tools", "inputRequests"))
MAX_INPUT_REQUESTS = 100  # in one result

type Send = Callable[[Message], Awaitable[None]]


class Conversation:
    """One stream of messages from one server. It also watches HTTP responses."""

    def __init__(
        self, judge: Judge, listings: Listings, opener: Call, lineage: TraceContext, send: Send
    ) -> None:
        self.server = mcp.server_key(opener.url)
        self.send = send  # a message of the guard's own, to the server
        self.rewrites = judge.policy.hides_tools and not judge.observing
        self._judge = judge
        self._listings = listings
        self._opener = opener
        self._lineage = lineage
        self._awaiting: dict[Id | None, CallState] = {}
        self._asked: dict[str, asyncio.Future[Message]] = {}

    def expect(self, case: CallState) -> bool:
        """Close the case when its reply comes. False if there will be none."""
        message = case.call.content
        if not jsonrpc.expects_reply(message):
            return False
        if earlier := self._awaiting.get(message["id"]):
            self._judge.close(earlier, Outcome.CANCELLED)
        self._awaiting[message["id"]] = case
        return True

    def forget(self, request_id: Id | None, outcome: Outcome) -> None:
        if case := self._awaiting.pop(request_id, None):
            self._judge.close(case, outcome)

    def drop(self, case: CallState) -> None:
        """The case has been closed elsewhere."""
        self._awaiting = {
            request_id: other for request_id, other in self._awaiting.items() if other is not case
        }

    def end(self, outcome: Outcome) -> None:
        for request_id in list(self._awaiting):
            self.forget(request_id, outcome)

    def apologies(self, text: str) -> list[Message]:
        """An error for each request that will now get no reply."""
        return [mcp.reply(case.call.content, INTERNAL_ERROR, text) for case in self._awaiting.values()]

    def last_words(self, text: str) -> bytes | None:
        return b"".join(sse.encode(strict_json.dumps(reply), b"message") for reply in self.apologies(text))

    async def ask(self, request: Message) -> Message:
        """A request of the guard's own, where replies come on this stream. The app never sees the reply."""
        request_id = f"npamp-guard-{secrets.token_hex(8)}"
        reply: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        self._asked[request_id] = reply
        await self.send(request | {"id": request_id})
        return await reply

    async def event(self, event: sse.Event) -> bytes:
        data = event.data
        released = await self.whole(data) if data else data
        if released is data:
            return event.raw
        return event.with_data(released).raw if released else b""

    async def finish(self) -> bytes:
        return b""

    async def whole(self, body: bytes) -> bytes:
        """Empty if nothing of it is for the app."""
        try:
            document = strict_json.loads(body)
        except (NotJson, Ambiguous) as problem:
            # A lenient client might find a request in it. Text that cannot hold one is harmless.
            if self._opener.protocol is Protocol.MCP and mcp.may_hold_a_request(body):
                raise Ambiguous(str(problem)) from None
            return body
        messages = document if isinstance(document, list) else [document]
        if self._opener.protocol is not Protocol.MCP and not jsonrpc.resembles(document, ()):
            return body
        reviewed = [await self._review(item) if isinstance(item, dict) else item for item in messages]
        if all(after is before for after, before in zip(reviewed, messages, strict=True)):
            return body
        kept = [message for message in reviewed if message is not None]
        return strict_json.dumps(kept if isinstance(document, list) else kept[0]) if kept else b""

    async def _review(self, message: Message) -> Message | None:
        strict_json.require_exact_keys(message, _MESSAGE_KEYS)
        method, request_id = message.get("method"), message.get("id")
        if isinstance(request_id, list | dict) or not isinstance(method, str | None):
            raise Ambiguous("a message from the server is not JSON-RPC")
        if method is None:
            return await self._review_reply(message)
        if method == mcp.TOOLS_CHANGED:
            self._listings.forget(self.server)
        if "id" not in message and (method.startswith("notifications/") or method not in mcp.METHOD_EFFECTS):
            return message
        refusal = await self._judge_request(message, self._lineage)
        if refusal is None:
            return message
        if "id" in message:
            await self.send(jsonrpc.error_reply(message, REFUSED, refusal.explanation))
        return None

    async def _judge_request(self, request: Message, lineage: TraceContext) -> Verdict | None:
        case = await self._judge.rule_on(mcp.describe_from_server(request, self._opener), lineage)
        if case.proceeds and self._judge.side is Side.EGRESS:
            await self._judge.issue_receipt(case, Side.INGRESS)
        return None if case.proceeds else case.verdict

    async def _review_reply(self, reply: Message) -> Message | None:
        case, result = self._awaiting.get(reply.get("id")), reply.get("result")
        released = reply
        if isinstance(result, dict):
            strict_json.require_exact_keys(result, _RESULT_KEYS)
            if isinstance(result.get("tools"), list) and (case is None or case.call.method == mcp.TOOLS_LIST):
                released = await self._review_list(reply, result["tools"])
            if refusal := await self._judge_inputs(result, case):
                request = case.call.content if case else {"method": "", "id": reply.get("id")}
                released = mcp.reply(request, REFUSED, refusal.explanation)
            elif case is not None and result.get("resultType") == "input_required":
                await self._judge.issue_receipt(case, self._judge.side)
        if self._awaiting.pop(reply.get("id"), None) and case is not None:
            error = _error_in(released)
            self._judge.close(case, Outcome.ERROR if error else Outcome.OK, error=error, result=result)
        if isinstance(reply.get("id"), str) and (asked := self._asked.pop(reply["id"], None)):
            if not asked.done():
                asked.set_result(reply)
            return None
        return released

    async def _judge_inputs(self, result: dict[str, Any], case: CallState | None) -> Verdict | None:
        """Since revision 2026-07-28, a server's requests come inside a result."""
        requests = result.get("inputRequests") or {}
        if not isinstance(requests, dict) or len(requests) > MAX_INPUT_REQUESTS:
            raise Ambiguous(f"`inputRequests` is not an object of at most {MAX_INPUT_REQUESTS} requests")
        for request in requests.values():
            if not isinstance(request, dict) or not isinstance(request.get("method"), str):
                raise Ambiguous("an input request has no method")
            strict_json.require_exact_keys(request, _MESSAGE_KEYS)
            if refusal := await self._judge_request(request, case.lineage if case else self._lineage):
                return refusal
        return None

    async def _review_list(self, reply: Message, tools: list[Any]) -> Message:
        await self._judge.services.catalogue.observe(self.server, tools)
        if not self._judge.policy.hides_tools or self._judge.observing:
            return reply
        shown = [tool for tool in tools if not await self._is_hidden(tool)]
        if len(shown) == len(tools):
            return reply
        hidden = len(tools) - len(shown)
        server = mcp.server_url(self.server)
        self._judge.services.evidence.note(
            "rewrite", side=str(self._judge.side), url=server, hidden_tools=hidden
        )
        return reply | {"result": reply["result"] | {"tools": shown}}

    async def _is_hidden(self, tool: Any) -> bool:
        name = tool.get("name") if isinstance(tool, dict) else None
        if not isinstance(name, str):
            return False
        known = await self._judge.services.catalogue.lookup(self.server, name)
        call = replace(
            mcp.describe_from_server({"method": mcp.TOOLS_CALL, "params": {"name": name}}, self._opener),
            origin=Origin.APP,
            effect=known.effect if known else Effect.DESTRUCTIVE,
            effect_source=known.effect_source if known else EffectSource.UNLISTED,
        )
        return self._judge.policy.hides(call)


def _error_in(reply: Message) -> str | None:
    """`error.type`, as OpenTelemetry's MCP conventions have it."""
    error, result = reply.get("error"), reply.get("result")
    if error is not None:
        return str(error.get("code")) if isinstance(error, dict) else "error"
    return "tool_error" if isinstance(result, dict) and result.get("isError") is True else None
