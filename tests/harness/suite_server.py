"""An MCP server, on the official SDK, with all that npm's conformance suite calls."""

import asyncio
import json
from typing import Annotated

from mcp import types
from mcp.server.mcpserver import Audio, Context, Image, MCPServer, UserMessage
from pydantic import Field

PICTURE = Image(data=b"\x89PNG\r\n\x1a\n", format="png")
ASK_MODEL = types.CreateMessageRequest(
    params=types.CreateMessageRequestParams(
        messages=[types.SamplingMessage(role="user", content=types.TextContent(type="text", text="Well?"))],
        max_tokens=100,
    )
)


def _ask_person(field, kind="string"):
    schema = {"type": "object", "properties": {field: {"type": kind}}, "required": [field]}
    return types.ElicitRequest(
        params=types.ElicitRequestFormParams(message=f"{field}?", requested_schema=schema)
    )


# For each tool of revision 2026-07-28 that asks questions: what it asks, round by round.
ROUNDS = {
    "elicitation": [{"user_name": _ask_person("name")}],
    "sampling": [{"capital_question": ASK_MODEL}],
    "list_roots": [{"client_roots": types.ListRootsRequest()}],
    "request_state": [{"confirm": _ask_person("ok", "boolean")}],
    "tampered_state": [{"confirm": _ask_person("ok", "boolean")}],
    "multiple_inputs": [
        {"user_name": _ask_person("name"), "greeting": ASK_MODEL, "client_roots": types.ListRootsRequest()}
    ],
    "multi_round": [{"step1": _ask_person("name")}, {"step2": _ask_person("color")}],
}


def _embedded(uri):
    contents = types.TextResourceContents(uri=uri, mime_type="text/plain", text="Embedded.")
    return types.EmbeddedResource(type="resource", resource=contents)


def _giving(value):
    async def give():
        return value

    return give


def _asking(rounds):
    async def ask(context: Context) -> str | types.InputRequiredResult:
        done = int(context.request_state or 0)
        done += rounds[done].keys() <= (context.input_responses or {}).keys()
        if done == len(rounds):
            return "state-ok"
        return types.InputRequiredResult(input_requests=rounds[done], request_state=str(done))

    return ask


def _add_tools(server):
    tool = server.tool(description="For the suite.", structured_output=False)
    fixed = {
        "test_simple_text": "Some text.",
        "test_image_content": PICTURE,
        "test_audio_content": Audio(data=b"RIFF", format="wav"),
        "test_embedded_resource": _embedded("test://embedded-resource"),
        "test_multiple_content_types": ["Several kinds:", PICTURE, _embedded("test://mixed")],
    }
    made = {name: _giving(value) for name, value in fixed.items()}
    made |= {f"test_input_required_result_{name}": _asking(rounds) for name, rounds in ROUNDS.items()}
    for name, function in made.items():
        server.add_tool(function, name, description="For the suite.", structured_output=False)

    @tool
    async def test_error_handling():
        raise ValueError("as intended")

    @tool
    async def test_tool_with_logging(context: Context):
        for stage in "started", "working", "done":
            await context.info(stage)
            await asyncio.sleep(0.05)
        return "Logged."

    @tool
    async def test_tool_with_progress(context: Context):
        for percent in 0, 50, 100:
            await context.report_progress(percent, 100)
            await asyncio.sleep(0.05)
        return "Done."

    @tool
    async def test_sampling(prompt: str, context: Context):
        messages, request_id = ASK_MODEL.params.messages, context.request_id
        answer = await context.session.create_message(messages, max_tokens=100, related_request_id=request_id)
        return f"LLM response: {answer.content.text}"

    @tool
    async def test_elicitation(message: str, context: Context):
        schema = _ask_person("username").params.requested_schema
        return (await context.session.elicit_form(message, schema, context.request_id)).action

    @tool
    async def test_header(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]):
        return region


def _add_resources_and_prompts(server):
    about = {"description": "For the suite."}
    server.resource("test://static-text", name="text", **about)(_giving("Some text."))
    server.resource("test://static-binary", name="binary", mime_type="image/png", **about)(
        _giving(b"\x89PNG")
    )
    server.prompt("test_simple_prompt", **about)(_giving("A prompt."))
    server.prompt("test_prompt_with_image", **about)(_giving([UserMessage(PICTURE.to_image_content())]))

    @server.resource("test://template/{id}/data", mime_type="application/json", **about)
    async def template(id: str):
        return json.dumps({"id": id})

    @server.prompt(**about)
    async def test_prompt_with_arguments(arg1: str, arg2: str):
        return f"{arg1} and {arg2}"

    @server.prompt(**about)
    async def test_prompt_with_embedded_resource(resourceUri: str):
        return [UserMessage(_embedded(resourceUri))]

    @server.completion()
    async def complete(reference, argument, context):
        return types.Completion(values=["paris"])


def suite_server():
    server = MCPServer("suite", version="1", log_level=None)
    _add_tools(server)
    _add_resources_and_prompts(server)

    async def acknowledge(context, params):
        return types.EmptyResult()

    for method in "logging/setLevel", "resources/subscribe", "resources/unsubscribe":
        server._lowlevel_server.add_request_handler(method, types.RequestParams, acknowledge)
    return server
