"""A model that follows a script, behind OpenAI's Chat Completions and Responses APIs."""

import asyncio
import itertools
import json
import re
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any
from uuid import uuid4

from msgspec import Struct
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

type Json = dict[str, Any]


class Turn(Struct, frozen=True):
    """What the model has been told so far."""

    prompt: str
    results: tuple[str, ...] = ()  # of every tool call since the prompt, in order


class Reply(Struct, frozen=True):
    text: str = ""
    calls: Sequence[tuple[str, Json]] = ()  # tool names, with their arguments
    pause: float = 0  # seconds between the events of a stream
    input_tokens: int = 10
    output_tokens: int = 5


class ScriptedModel:
    def __init__(self, script: Callable[[Turn], Reply]) -> None:
        self._script = script
        self._stored: dict[str, Turn] = {}  # by response id, for `previous_response_id`
        self.app = Starlette(
            routes=[
                Route("/{prefix:path}/chat/completions", self._chat, methods=["POST"]),
                Route("/{prefix:path}/responses", self._responses, methods=["POST"]),
            ]
        )

    async def _chat(self, request: Request) -> Response:
        asked = await request.json()
        reply = self._script(_after(Turn(""), asked["messages"]))
        completion = _completion(asked["model"], reply)
        if asked.get("stream"):
            return _stream(_chat_events(completion), reply.pause)
        return JSONResponse(completion)

    async def _responses(self, request: Request) -> Response:
        asked = await request.json()
        items = asked["input"]
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        turn = _after(self._stored.get(asked.get("previous_response_id"), Turn("")), items)
        reply = self._script(turn)
        response = _response(asked["model"], reply)
        self._stored[response["id"]] = turn
        if asked.get("stream"):
            numbered = ({**event, "sequence_number": n} for n, event in enumerate(_response_events(response)))
            return _stream((f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in numbered), reply.pause)
        return JSONResponse(response)


def _after(turn: Turn, items: list[Json]) -> Turn:
    for item in items:
        if item.get("role") == "user":
            turn = Turn(_text(item["content"]))
        elif item.get("role") == "tool":
            turn = Turn(turn.prompt, (*turn.results, _text(item["content"])))
        elif item.get("type") == "function_call_output":
            turn = Turn(turn.prompt, (*turn.results, _text(item["output"])))
    return turn


def _text(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _new_id(kind: str) -> str:
    return f"{kind}_{uuid4().hex[:16]}"


def _pieces(text: str) -> list[str]:
    """Word by word, as a real model streams."""
    return re.findall(r"\S+\s*|\s+", text)


def _stream(events: Iterator[str], pause: float) -> Response:
    async def paced() -> AsyncIterator[str]:
        for event in events:
            yield event
            await asyncio.sleep(pause)

    return StreamingResponse(paced(), media_type="text/event-stream")


def _completion(model: str, reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.text or None}
    for name, arguments in reply.calls:
        function = {"name": name, "arguments": json.dumps(arguments)}
        message.setdefault("tool_calls", []).append(
            {"id": _new_id("call"), "type": "function", "function": function}
        )
    return {
        "id": _new_id("chatcmpl"),
        "object": "chat.completion",
        "created": 1,
        "model": model,
        "choices": [
            {"index": 0, "message": message, "finish_reason": "tool_calls" if reply.calls else "stop"}
        ],
        "usage": {
            "prompt_tokens": reply.input_tokens,
            "completion_tokens": reply.output_tokens,
            "total_tokens": reply.input_tokens + reply.output_tokens,
        },
    }


def _chat_deltas(message: Json) -> Iterator[Json]:
    yield {"role": "assistant"}
    for piece in _pieces(message["content"] or ""):
        yield {"content": piece}
    for index, call in enumerate(message.get("tool_calls", ())):
        yield {"tool_calls": [{"index": index, **call, "function": {**call["function"], "arguments": ""}}]}
        for piece in _pieces(call["function"]["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


def _chat_events(completion: Json) -> Iterator[str]:
    [choice] = completion["choices"]
    deltas = ((delta, None) for delta in _chat_deltas(choice["message"]))
    chunk = {**completion, "object": "chat.completion.chunk", "choices": []}
    for delta, finish_reason in itertools.chain(deltas, [({}, choice["finish_reason"])]):
        choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        yield f"data: {json.dumps({**chunk, 'choices': choices, 'usage': None})}\n\n"
    yield f"data: {json.dumps(chunk)}\n\n"
    yield "data: [DONE]\n\n"


def _response(model: str, reply: Reply) -> Json:
    output: list[Json] = []
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        output.append({"type": "message", "id": _new_id("msg"), "role": "assistant", "content": content})
    for name, arguments in reply.calls:
        ids = {"id": _new_id("fc"), "call_id": _new_id("call")}
        output.append({"type": "function_call", **ids, "name": name, "arguments": json.dumps(arguments)})
    return {
        "id": _new_id("resp"),
        "object": "response",
        "created_at": 1,
        "model": model,
        "status": "completed",
        "output": [{**item, "status": "completed"} for item in output],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": reply.input_tokens,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": reply.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.input_tokens + reply.output_tokens,
        },
    }


def _response_events(response: Json) -> Iterator[Json]:
    begun = {"status": "in_progress"}
    yield {"type": "response.created", "response": {**response, **begun, "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        added = {"type": "response.output_item.added", "output_index": index}
        if item["type"] == "message":
            text = item["content"][0]["text"]
            place |= {"content_index": 0, "logprobs": []}
            yield {**added, "item": {**item, **begun, "content": []}}
            for piece in _pieces(text):
                yield {"type": "response.output_text.delta", **place, "delta": piece}
            yield {"type": "response.output_text.done", **place, "text": text}
        else:
            yield {**added, "item": {**item, **begun, "arguments": ""}}
            for piece in _pieces(item["arguments"]):
                yield {"type": "response.function_call_arguments.delta", **place, "delta": piece}
            whole = {"name": item["name"], "arguments": item["arguments"]}
            yield {"type": "response.function_call_arguments.done", **place, **whole}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": response}
