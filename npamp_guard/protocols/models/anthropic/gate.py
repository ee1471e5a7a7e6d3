"""The gate for Messages. Clients go by a block's `type` wherever it stands, so this does too."""

import json
from typing import Any

from npamp_guard.core.messages import Response, media_type
from npamp_guard.formats import aws_events
from npamp_guard.protocols.models.anthropic.prompt import HOSTED_RESULT
from npamp_guard.protocols.models.block_gate import BlockGate, Draft
from npamp_guard.protocols.models.call_site import CallSite
from npamp_guard.protocols.models.checker import ToolCallChecker, require_few
from npamp_guard.protocols.models.framing import AWS_ERROR, AwsChunks, Framing
from npamp_guard.protocols.models.json_gate import Body, tokens
from npamp_guard.protocols.models.provider import FAILED_DEPENDENCY
from npamp_guard.protocols.models.requests import objects, string_at
from npamp_guard.protocols.models.shapes import UnreadableReply, array, members, position, string

_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_PART = "input_json_delta"
_INPUT_TOKENS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


def error_body(status: int, message: str) -> Body:
    kind = "permission_error" if status == 403 else "api_error"
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessagesGate(BlockGate):
    KEYS = ("content", "content_block", "delta", "message", "error")

    def __init__(self, checker: ToolCallChecker, limit: int, settings: Any) -> None:
        super().__init__(checker, limit, settings)
        self._counts: Body = {}
        self._hosted_names: dict[str, str] = {}
        self._blocks = 0
        self._call_at: dict[int, Draft | None] = {}  # by its place among the blocks; None if it came whole

    def _error_event(self, message: str) -> tuple[str, Body]:
        return "error", error_body(FAILED_DEPENDENCY, message)

    def _arguments_event(self, index: int, text: str) -> tuple[str, Body]:
        kind = "content_block_delta"
        return kind, {"type": kind, "index": index, "delta": {"type": _PART, "partial_json": text}}

    async def _read_reply(self, reply: Body) -> bool:
        self._note_model(reply.get("model"))
        self._count(reply.get("usage"))
        edited = False
        for block in array(reply.get("content")):
            if site := self._read_block(members(block, "type")):
                self._call_at[self._blocks] = None
                self._ids.add(site.read().id)
                edited |= await self._judge(site)
            self._blocks += 1
        return edited

    async def _read_event(self, raw: bytes, name: str, body: Body) -> bytes | None:
        kind = members(body, "type", "index").get("type") or name
        if body.get("content") or sum(body.get(key) is not None for key in ("content_block", "delta")) > 1:
            raise UnreadableReply("the reply has an event of two kinds")
        index = position(body.get("index")) or 0
        if kind != "error" and isinstance(body.get("message"), dict):
            self._require_kind("message_start", name, body)
            if self._blocks:
                raise UnreadableReply("the reply starts twice")
            edited = await self._read_reply(members(body["message"], "content"))
            return self._framing.edited(raw, body) if edited else None
        if body.get("content_block") is not None:
            self._require_kind("content_block_start", name, body)
            return self._start_block(index, members(body["content_block"], "type"), raw, body)
        self._count(body.get("usage"))
        delta = members(body.get("delta"), "type", "partial_json")
        if delta.get("type") == _PART or "partial_json" in delta:
            self._require_kind("content_block_delta", name, body)
            return self._add_part(index, delta, raw)
        _require_no_call(delta)
        self._note_text(index, delta.get("text") or delta.get("thinking"))
        if kind == "error" or name == AWS_ERROR:
            return self._fail(raw)
        if kind == "content_block_stop":
            return await self._stop(index, raw)
        return await self._end(raw) if kind == "message_stop" else None

    def _start_block(self, index: int, block: Body, raw: bytes, body: Body) -> bytes | None:
        site, place = self._read_block(block, index), self._blocks
        self._blocks += 1
        if site is not None:
            self._call_at[place] = self._start(index, site, raw, body)
            return b""
        if block.get("type") in _CALLS:
            self._start_hosted(index, string(block.get("id")))
        return None

    def _add_part(self, index: int, delta: Body, raw: bytes) -> bytes | None:
        # The SDK takes the index for a place in its list of blocks, whatever the blocks called themselves.
        owner = self._open.get(index)
        misplaced = index in self._call_at and (owner is None or owner is not self._call_at[index])
        if misplaced or delta.get("type") != _PART:
            raise UnreadableReply("the reply has arguments that clients would give to different tool calls")
        if owner is None:  # a hosted tool's, which goes back to the model as its own words
            self._note_text(index, delta.get("partial_json"))
        return self._extend(index, string(delta.get("partial_json")), raw)

    def _read_block(self, block: Body, index: int | None = None) -> CallSite | None:
        """The call in it, if the app may run it."""
        kind, name = string(block.get("type")), string_at(block, "name") or ""
        # No hosted tool has the name of one of the app's, and some clients go by the name.
        if kind == "tool_use" or (kind == "server_tool_use" and name in self._checker.offered):
            return CallSite(block, "input")
        if kind in _CALLS:
            self._hosted_names[string(block.get("id"))] = name
            require_few(len(self._hosted_names))
            if block.get("input"):
                self._note_text(self._blocks if index is None else index, json.dumps(block["input"]))
            return None
        _require_no_call(block)
        if kind.endswith(HOSTED_RESULT):
            call_id = string(block.get("tool_use_id"))
            tool = self._hosted_names.get(call_id) or kind.removesuffix(HOSTED_RESULT)
            self._note_result(tool, call_id, block.get("content"))
        self._note_text(self._blocks if index is None else index, block.get("text") or block.get("thinking"))
        return None

    def _count(self, usage: Any) -> None:
        """A stream's counts are running totals, and its last event may leave some out."""
        if not isinstance(usage, dict):
            return
        keys = (*_INPUT_TOKENS, "output_tokens", "iterations")
        self._counts |= {key: usage[key] for key in keys if usage.get(key)}
        # The totals leave out what compaction and an advisor used.
        steps = objects(self._counts.get("iterations"))
        self._note_usage(
            *(
                max(tokens(self._counts, *kinds), sum(tokens(step, *kinds) for step in steps))
                for kinds in (_INPUT_TOKENS, ("output_tokens",))
            )
        )


class InvokeModelGate(MessagesGate):
    """On Bedrock, which wraps the same events in its own stream."""

    def _framing_of(self, head: Response) -> Framing | None:
        streams = self._settings["stream"] or media_type(head.headers) == aws_events.MEDIA_TYPE
        return AwsChunks() if streams else None

    def _error_event(self, message: str) -> tuple[str, Body]:
        return AWS_ERROR, {"message": message}


def _require_no_call(block: Body) -> None:
    """MAF reads a delta, and what is inside a hosted MCP tool's result, as it reads a block."""
    kind = block.get("type")
    if kind in (*_CALLS, _PART) or (kind is None and "input" in block):
        raise UnreadableReply("the reply has part of a tool call where none belongs")
    content = block.get("content") if kind == "mcp_tool_result" else None
    for inner in objects([content] if isinstance(content, dict) else content):
        _require_no_call(inner)
