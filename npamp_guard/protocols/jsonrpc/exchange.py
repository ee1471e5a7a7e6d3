"""What MCP's and A2A's exchanges share."""

from collections.abc import Awaitable, Callable

from npamp_guard.core.calls import Call, TraceFacts
from npamp_guard.core.messages import Response
from npamp_guard.protocols.http.events import EventExchange


class RpcExchange(EventExchange):
    on_success: Callable[[], Awaitable[None]] | None = None  # the URL has shown that it speaks the protocol

    def trace_facts(self, call: Call) -> TraceFacts:
        return TraceFacts(call.content.get("id") if isinstance(call.content, dict) else None)

    async def answered(self, head: Response) -> None:
        if head.status == 200 and self.on_success is not None:
            await self.on_success()
