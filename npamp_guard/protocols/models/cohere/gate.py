"""The gate for v2 chat."""

from typing import Any

from npamp_guard.protocols.models.block_gate import BlockGate
from npamp_guard.protocols.models.call_site import CallSite
from npamp_guard.protocols.models.json_gate import Body, tokens
from npamp_guard.protocols.models.requests import objects, value_at
from npamp_guard.protocols.models.shapes import UnreadableReply, array, members, position, string


class CohereGate(BlockGate):
    KEYS = ("message", "delta", "index")

    def _error_event(self, message: str) -> tuple[str, Body]:
        return "message-end", {"type": "message-end", "delta": {"finish_reason": "ERROR", "error": message}}

    def _arguments_event(self, index: int, text: str) -> tuple[str, Body]:
        kind, message = "tool-call-delta", {"tool_calls": {"function": {"arguments": text}}}
        return kind, {"type": kind, "index": index, "delta": {"message": message}}

    async def _read_reply(self, reply: Body) -> bool:
        self._count(reply.get("usage"))
        calls = array(self._read_message(reply))
        return any([await self._judge(_site(wrapper)) for wrapper in calls])

    async def _read_event(self, raw: bytes, name: str, body: Body) -> bytes | None:
        kind, index = members(body, "type").get("type"), position(body.get("index")) or 0
        if self._read_message(body):
            raise UnreadableReply("the reply has a whole tool call among its events")
        delta = members(body.get("delta"), "message")
        if wrapper := self._read_message(delta):
            site = _site(wrapper)
            if kind == "tool-call-start":
                self._require_kind(kind, name, body)
                self._start(index, site, raw, body)
                return b""
            self._require_kind("tool-call-delta", name, body)
            if site.read().name:
                raise UnreadableReply("the reply names a tool call after its start")
            return self._extend(index, string(site.arguments), raw)
        if kind == "tool-call-end":
            return await self._stop(index, raw)
        if kind != "message-end":
            return None
        self._count(delta.get("usage"))
        return self._fail(raw) if delta.get("finish_reason") == "ERROR" else await self._end(raw)

    def _read_message(self, holder: Body) -> Any:
        """Returns its `tool_calls`: a list in a whole reply, and one call in an event."""
        message = members(holder.get("message"), "tool_calls")
        content = message.get("content")
        self._note_text("tool_plan", message.get("tool_plan"))
        for part in objects([content] if isinstance(content, dict) else content):
            for key in ("thinking", "text"):
                self._note_text(key, part.get(key))
        return message.get("tool_calls")

    def _count(self, usage: Any) -> None:
        counts = value_at(usage, "billed_units") or value_at(usage, "tokens")
        self._note_usage(tokens(counts, "input_tokens"), tokens(counts, "output_tokens"))


def _site(wrapper: Any) -> CallSite:
    wrapper = members(wrapper, "function")
    return CallSite(members(wrapper.get("function")), "arguments", wrapper=wrapper)
