"""The official MCP client and server with a pair between them, in each revision and transport over HTTP."""

import asyncio
import functools
import itertools

import httpx2
import pytest
from mcp import Client, MCPError, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import Context
from mcp.server.streamable_http import EventMessage, EventStore

from npamp_guard.demo.notes import READ
from tests.harness import PATIENCE, effects, wait_for

REVISIONS = ["2026-07-28", "2025-11-25", "sse"]
REFUSED = "Refused by npamp-guard"
POLICY = effects(
    destructive="deny",
    rules=[
        {"id": "no-prompts", "match": {"method": "prompts/get"}, "decision": "deny"},
        {
            "id": "no-such-sample",
            "match": {"method": "sampling/createMessage"},
            "when": 'args.messages[0].content.text == "forbidden"',
            "decision": "deny",
        },
    ],
)


@pytest.fixture(scope="module", params=["ingress", "egress"])
def pair(request, module_lab, stock):
    """Only the named side has the policy, so each is shown to refuse in a way that the client survives."""
    lax = effects(destructive="allow")
    near, far = (POLICY, lax) if request.param == "ingress" else (lax, POLICY)
    return module_lab.pair(near, egress_policy=far, stock=stock)


@pytest.fixture(scope="module", params=REVISIONS)
def shared_server(request, module_lab):
    return module_lab.mcp(request.param)


@pytest.fixture
def server(shared_server):
    shared_server.ran.clear()
    shared_server.requests.clear()
    return shared_server


def connect(pair, server, **options):
    http = functools.partial(pair.client, httpx2.AsyncClient)
    if server.url.endswith("/sse"):
        transport = sse_client(server.url, timeout=PATIENCE, httpx_client_factory=http)
        options["mode"] = "legacy"
    else:
        transport = streamable_http_client(server.url, http_client=http())
    return Client(transport, read_timeout_seconds=PATIENCE, **options)


def text_of(result):
    return result.content[0].text


async def until(condition, what):
    await asyncio.to_thread(wait_for, condition, what)


async def test_allowed_then_denied_then_allowed(pair, server):
    async with connect(pair, server) as client:
        listed = await client.list_tools()
        before = await client.call_tool("read_note", {"name": "plan"})
        destructive = await client.call_tool("delete_note", {"name": "plan"})
        unannotated = await client.call_tool("tidy_up")
        after = await client.call_tool("read_note", {"name": "plan"})

    assert {"read_note", "delete_note", "tidy_up"} <= {tool.name for tool in listed.tools}
    assert text_of(before) == text_of(after) == "Ship on Friday."
    for refusal in destructive, unannotated:
        assert refusal.is_error
        assert REFUSED in text_of(refusal) and "WARD.md" in text_of(refusal)
    assert [call["params"]["name"] for call in server.calls()] == ["read_note", "read_note"]


async def test_another_method_is_refused_with_an_error_that_the_session_survives(pair, server):
    async with connect(pair, server) as client:
        with pytest.raises(MCPError, match="no-prompts"):
            await client.get_prompt("any")
        assert text_of(await client.call_tool("echo", {"text": "still here"})) == "still here"
    assert server.calls("prompts/get") == []


async def test_progress(pair, server):
    reports = []

    async def on_progress(progress, total, message):
        reports.append((progress, total))

    async with connect(pair, server) as client:
        result = await client.call_tool("count", {"steps": 3}, progress_callback=on_progress)
        await until(lambda: len(reports) == 3, "three reports")
    assert (text_of(result), reports) == ("Counted to 3.", [(1, 3), (2, 3), (3, 3)])


async def test_sampling_is_judged_as_a_request_from_the_server(pair, server):
    asked = []

    async def sample(context, params):
        asked.append(params.messages[0].content.text)
        content = types.TextContent(type="text", text="yes")
        return types.CreateMessageResult(role="assistant", content=content, model="scripted")

    async with connect(pair, server, sampling_callback=sample) as client:

        async def ask(question):
            try:
                return text_of(await client.call_tool("ask_model", {"question": question}))
            except MCPError as error:  # a server may pass the refusal on as its own error
                return str(error)

        answers = [await ask(question) for question in ("first", "forbidden", "last")]

    assert asked == ["first", "last"]
    assert answers[0] == answers[2] == "The model said yes"
    assert "no-such-sample" in answers[1]


async def test_elicitation(pair, server):
    async def elicit(context, params):
        assert params.message == "Who is there?"
        return types.ElicitResult(action="accept", content={"name": "Ada"})

    async with connect(pair, server, elicitation_callback=elicit) as client:
        assert text_of(await client.call_tool("ask_person")) == "Hello, Ada."
    assert server.ran == ["ask_person"]


async def test_cancellation_reaches_the_tool(pair, server):
    async with connect(pair, server) as client:
        waiting = asyncio.create_task(client.call_tool("wait", {"seconds": 600}))
        await until(lambda: "wait" in server.ran, "the tool to start")
        waiting.cancel()
        await until(lambda: "wait cancelled" in server.ran, "the tool to be cancelled")
        assert text_of(await client.call_tool("echo", {"text": "next"})) == "next"


def with_announcer(server):
    @server.server.tool(annotations=READ)
    async def announce(context: Context) -> str:
        await context.notify_resources_changed()
        if context.protocol_version < "2026":
            await context.session.send_resource_list_changed()
        return "announced"

    return server


async def test_the_get_stream_carries_notifications_and_delete_ends_the_session(pair, lab):
    server, heard = with_announcer(lab.mcp("2025-11-25")), asyncio.Queue()
    async with connect(pair, server, message_handler=heard.put) as client:
        await until(lambda: any(seen.method == "GET" for seen in server.requests), "the GET stream")
        await client.call_tool("announce")
        assert (
            await asyncio.wait_for(heard.get(), PATIENCE)
        ).method == "notifications/resources/list_changed"

    [ending] = [seen for seen in server.requests if seen.method == "DELETE"]
    sessions = {seen.header("Mcp-Session-Id") for seen in server.requests} - {None}
    assert sessions == {ending.header("Mcp-Session-Id")}


async def test_a_subscription_stays_open_and_carries_notifications(pair, lab):
    server = with_announcer(lab.mcp())
    async with connect(pair, server) as client, client.listen(resources_list_changed=True) as events:
        await client.call_tool("announce")
        event = await asyncio.wait_for(anext(aiter(events)), PATIENCE)
    assert type(event).__name__ == "ResourcesListChanged"


class Journal(EventStore):
    def __init__(self):
        self.events = []

    async def store_event(self, stream_id, message):
        self.events.append((stream_id, message))
        return str(len(self.events))

    async def replay_events_after(self, last_event_id, send_callback):
        last = int(last_event_id)
        stream_id = self.events[last - 1][0]
        for number, (stream, message) in itertools.islice(enumerate(self.events, 1), last, None):
            if stream == stream_id and message is not None:
                await send_callback(EventMessage(message, str(number)))
        return stream_id


async def test_a_stream_is_resumed_by_last_event_id(pair, lab):
    server = lab.mcp("2025-11-25", event_store=Journal(), retry_interval=10)

    @server.server.tool(annotations=READ, structured_output=False)
    async def hang_up(context: Context) -> str:
        server.ran.append("hang_up")
        await context.report_progress(1)
        await context.close_sse_stream()
        return "after the break"

    async with connect(pair, server) as client:
        assert text_of(await client.call_tool("hang_up")) == "after the break"
    assert any(seen.header("Last-Event-ID") for seen in server.requests)
    assert server.ran == ["hang_up"]


async def test_a_legacy_endpoint_under_a_prefix_works_and_refusals_come_on_the_stream(pair, lab):
    server = lab.mcp("sse", sse_path="/team/sse", message_path="/team/messages/")
    async with connect(pair, server) as client:
        assert REFUSED in text_of(await client.call_tool("delete_note", {"name": "plan"}))
        assert text_of(await client.call_tool("read_note", {"name": "plan"})) == "Ship on Friday."
    assert {seen.target.partition("?")[0] for seen in server.requests} == {"/team/sse", "/team/messages/"}
    assert not server.saw("delete_note")
