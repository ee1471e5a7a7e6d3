"""The gate for Chat Completions.

Nothing says that a streamed call is complete, and clients take arguments that come after the finish reason.
So the calls wait for the end of the stream, which follows them at once.
"""

import re
from typing import Any

from npamp_guard.core.prompt import ToolCall
from npamp_guard.formats import json_edit, sse
from npamp_guard.protocols.models.checker import ToolCallChecker
from npamp_guard.protocols.models.gate import EventGate, read_usage
from npamp_guard.protocols.models.openai.chat_calls import Assembly, Draft, Fragment, fragments_of
from npamp_guard.protocols.models.shapes import UnreadableReply, array, members, parse, position

_CHOICE_KEYS = ("index", "delta", "message", "finish_reason")
_TEXT_KEYS = ("content", "refusal", "reasoning", "reasoning_content", "audio")
_MENTIONS_CALL = re.compile(rb'"(?:tool|function)_?(?:call|use)', re.IGNORECASE)


class ChatGate(EventGate):
    NOTABLE = (
        re.compile(rb'_(?:call(?!s?": ?(?:null|\[\]))|tokens"|reason"\s*:\s*")'),
        re.compile(rb'"error"'),
        re.compile(rb"\[done"),
    )

    def __init__(self, checker: ToolCallChecker, limit: int, settings: Any) -> None:
        super().__init__(checker, limit, settings)
        self._assembly = Assembly()
        self._calling: set[int | None] = set()  # choices with a call and no finish reason yet
        self._holds_text = False
        self._settled = False

    async def whole(self, body: bytes) -> bytes:
        reply = members(parse(body), "choices")
        self._note_usage(reply)
        renamed = False
        for choice in _choices(reply, body):
            for key in ("message", "delta"):
                for fragment in fragments_of(choice.get(key), None):
                    draft = Draft([fragment], fragment.id)
                    if call := draft.call():
                        renamed |= await self._judge(draft, call)
        return json_edit.spliced(body, reply) if renamed else body

    async def _read(self, event: sse.Event, body: Any) -> bytes:
        chunk = members(body, "choices")
        self._note_usage(chunk)
        fragments: list[Fragment] = []
        has_text = finishes = False
        for choice in _choices(chunk, event.raw):
            index, delta = position(choice.get("index")), members(choice.get("delta"))
            if any(fragments_of(choice.get("message"), index)):
                raise UnreadableReply("the reply has a whole tool call among its deltas")
            if found := list(fragments_of(delta, index)):
                fragments += found
                self._calling.add(index)
                self.ended = False
            has_text |= any(delta.get(key) for key in _TEXT_KEYS)
            if choice.get("finish_reason"):
                finishes = True
                self._calling.discard(index)
                self.ended = not self._calling  # some servers send no [DONE]
        if fragments or (finishes and self._backlog.events):
            self._hold(event, chunk, fragments)
            self._holds_text |= has_text
            return b""
        if chunk.get("error"):
            self._assembly, self.ended, self._settled = Assembly(), True, True
            return self._backlog.abandon() + event.raw
        if has_text and not self._holds_text:  # text must not overtake text
            return self._backlog.overtake(event.raw)
        return self._backlog.follow(event.raw)

    def _hold(self, event: sse.Event, chunk: dict[str, Any], fragments: list[Fragment]) -> None:
        if self._settled:
            raise UnreadableReply("the reply has a tool call after its end")
        held = self._backlog.pin(event.raw, chunk)
        for fragment in fragments:
            fragment.event = held
            self._assembly.add(fragment)

    async def _settle(self) -> bytes:
        assembly, self._assembly, self._settled = self._assembly, Assembly(), True
        edited = {}
        for draft, call in assembly.calls().items():
            if await self._judge(draft, call):
                edited.update({id(part.event): part.event for part in draft.fragments if part.name})
        for held in filter(None, edited.values()):
            held.rewrite()
        return self._backlog.release()

    async def _judge(self, draft: Draft, call: ToolCall) -> bool:
        """Returns whether the draft's fragments were edited."""
        if refusal := await self._checker.check(call):
            draft.rename(refusal.name, refusal.id)
        elif draft.has_split_name:
            # The SDK joins the pieces and MAF takes the first. Both must get the name that was judged.
            draft.rename(call.name, call.id)
        else:
            return False
        return True

    def _note_usage(self, reply: dict[str, Any]) -> None:
        self.usage = read_usage(reply, "prompt_tokens", "completion_tokens") or self.usage


def _choices(reply: dict[str, Any], raw: bytes) -> list[dict[str, Any]]:
    if "choices" not in reply and not reply.get("error") and _MENTIONS_CALL.search(raw):
        raise UnreadableReply("the reply has tool calls, and is not a chat completion")
    return [members(choice, *_CHOICE_KEYS) for choice in array(reply.get("choices"))]
