"""The gate for Converse and ConverseStream."""

from npamp_guard.core.messages import Response, media_type
from npamp_guard.formats import aws_events
from npamp_guard.protocols.models.block_gate import BlockGate
from npamp_guard.protocols.models.call_site import CallSite
from npamp_guard.protocols.models.framing import AWS_ERROR, AwsEvents, Framing
from npamp_guard.protocols.models.json_gate import Body, tokens
from npamp_guard.protocols.models.requests import string_at, value_at
from npamp_guard.protocols.models.shapes import UnreadableReply, array, members, position, string

_INDEX = "contentBlockIndex"


class ConverseGate(BlockGate):
    KEYS = ("output", "start", "delta", "stopReason", "usage", "metrics", "trace")

    def _framing_of(self, head: Response) -> Framing | None:
        streams = self._settings["stream"] or media_type(head.headers) == aws_events.MEDIA_TYPE
        return AwsEvents() if streams else None

    def _error_event(self, message: str) -> tuple[str, Body]:
        return AWS_ERROR, {"message": message}

    def _arguments_event(self, index: int, text: str) -> tuple[str, Body]:
        return "contentBlockDelta", {_INDEX: index, "delta": {"toolUse": {"input": text}}}

    async def _read_reply(self, reply: Body) -> bool:
        self._count(reply)
        message = members(members(reply.get("output"), "message").get("message"), "content")
        edited = False
        for index, block in enumerate(array(message.get("content"))):
            use = self._read_block(index, members(block, "toolUse"))
            if use is not None and not self._is_hosted(use):
                edited |= await self._judge(CallSite(use, "input", "toolUseId"))
        return edited

    async def _read_event(self, raw: bytes, name: str, body: Body) -> bytes | None:
        index = position(members(body, _INDEX).get(_INDEX)) or 0
        key = "start" if name == "contentBlockStart" else "delta"
        block = members(body.get(key), "toolUse")
        if (use := self._read_block(index, block)) is not None:
            # Clients would take the other member, or skip the event, and so miss this part.
            is_mixed = sum(member is not None for member in block.values()) > 1
            if is_mixed or name not in ("contentBlockStart", "contentBlockDelta"):
                raise UnreadableReply("the reply has part of a tool call where none belongs")
            if key == "delta":
                return self._extend(index, string(members(use, "input").get("input")), raw)
            if self._is_hosted(use):
                self._start_hosted(index, string(use.get("toolUseId")))
                return None
            if use.get("input"):  # botocore drops it, and other clients may not
                raise UnreadableReply("the reply has arguments where none belong")
            self._start(index, CallSite(use, "input", "toolUseId"), raw, body)
            return b""
        self._count(body)
        if name == AWS_ERROR:
            return self._fail(raw)
        if name == "contentBlockStop":
            return await self._stop(index, raw)
        return await self._end(raw) if name == "messageStop" else None

    def _read_block(self, index: int, block: Body) -> Body | None:
        """A whole block, or its start, or a delta. Returns its `toolUse`."""
        reasoning = block.get("reasoningContent")
        thought = string_at(reasoning, "text") or string_at(reasoning, "reasoningText", "text")
        self._note_text(index, block.get("text") or thought)
        if result := block.get("toolResult"):
            self._note_result(value_at(result, "type"), value_at(result, "toolUseId"), result)
        if citations := block.get("citationsContent") or block.get("citation"):
            self._note_result("citations", "", citations)
        return None if block.get("toolUse") is None else members(block["toolUse"], "name", "type")

    def _is_hosted(self, use: Body) -> bool:
        """MAF pays no heed to the type, and would run a tool of its own that has this name."""
        name = string(use.get("name"))
        is_declared = name in self._settings["hosted"] and name not in self._checker.offered
        return is_declared and use.get("type") == "server_tool_use"

    def _count(self, reply: Body) -> None:
        usage = reply.get("usage")
        read = tokens(usage, "inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens")
        self._note_usage(read, tokens(usage, "outputTokens"))
