"""How other agent proxies have broken for their users, and must not here. Each docstring names the report."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.harness import PATIENCE, effects, rpc_reply, rpc_request, sse_data, tool_call, wait_for
from tests.harness.rpc import ACCEPT

IDLE = 3  # seconds: each of the guard's timers that a test could outlast
LIMIT = 8 << 20
POLICY = effects(destructive="deny") + '## Network\n\ndeny:\n  - "*://localhost/**"\ndefault: allow\n'
RUN = {"threadId": "t", "runId": "r", "messages": []}


@pytest.fixture(scope="module")
def pair(module_lab):
    timers = {"request_seconds": IDLE, "stalled_seconds": IDLE, "session_idle_seconds": IDLE}
    return module_lab.pair(POLICY, limits={**timers, "body_bytes": LIMIT})


@pytest.fixture(scope="module")
def server(module_lab):
    return module_lab.mcp(max_request_body_size=2 * LIMIT)


@pytest.fixture
def client(pair):
    with pair.client() as client:
        yield client


@pytest.fixture(scope="module", autouse=True)
def slow_call(pair, server):
    """Begun first, so that the other tests run while it waits."""

    def wait():
        with pair.client(timeout=35 + PATIENCE) as client:
            return rpc_reply(client.post(server.url, **tool_call("wait", seconds=35)))

    background = ThreadPoolExecutor()
    future = background.submit(wait)
    wait_for(lambda: "wait" in server.ran or future.done(), "the slow tool to start")
    yield future
    background.shutdown(wait=False)


def text_of(reply):
    return reply["result"]["content"][0]["text"]


def test_a_fast_call_does_not_wait_for_a_slow_one(client, server, slow_call):
    """stacklok/toolhive#4061"""
    assert text_of(rpc_reply(client.post(server.url, **tool_call("echo", text="quick")))) == "quick"
    assert not slow_call.done()


PROGRESS = {
    "jsonrpc": "2.0",
    "method": "notifications/progress",
    "params": {"progressToken": 1, "progress": 1},
}
STATUS = {"jsonrpc": "2.0", "id": 1, "result": {"statusUpdate": {"taskId": "t"}}}
STREAMS = {  # the request, and an event that may be repeated in answer to it
    "http": ("GET", "/events", {}, {"n": 1}),
    "mcp": ("POST", "/mcp", rpc_request("resources/read", {"uri": "note://a"}), PROGRESS),
    "mcp-get": ("GET", "/mcp", {"headers": {**ACCEPT, "Mcp-Session-Id": "s"}}, PROGRESS),
    "a2a": ("POST", "/rpc", {"json": {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage"}}, STATUS),
    "agui": (
        "POST",
        "/agent",
        {"json": RUN},
        {"type": "TEXT_MESSAGE_CONTENT", "messageId": "m", "delta": "a"},
    ),
    "openai": (
        "POST",
        "/v1/chat/completions",
        {"json": {"model": "m", "stream": True, "messages": []}},
        {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": "a"}}]},
    ),
}


def events_of(response):
    return (line for line in response.iter_lines() if line)


@pytest.mark.parametrize("surface", STREAMS)
def test_each_event_arrives_before_the_next_is_sent(client, lab, surface):
    """mitmproxy/mitmproxy#4469"""
    method, path, request, event = STREAMS[surface]
    taken = threading.Semaphore(0)

    def in_step(exchange):
        exchange.start()
        while taken.acquire(timeout=2 * PATIENCE):
            exchange.event(event)

    with client.stream(method, lab.raw(in_step).origin + path, **request) as response:
        events = events_of(response)
        for _ in range(3):
            taken.release()
            assert next(events) == f"data: {json.dumps(event)}"


@pytest.mark.parametrize("answering", [False, True], ids=["before-the-head", "mid-stream"])
@pytest.mark.parametrize("surface", STREAMS)
async def test_the_server_sees_a_caller_leave(pair, lab, surface, answering):
    method, path, request, event = STREAMS[surface]
    left, listening = threading.Event(), asyncio.Event()

    def wait_for_the_end(exchange):
        if answering:
            exchange.start()
            exchange.event(event)
        if exchange.caller_left():
            left.set()

    server = lab.raw(wait_for_the_end)

    async def caller():
        async with (
            pair.client(httpx.AsyncClient) as client,
            client.stream(method, server.origin + path, **request) as response,
        ):
            async for _ in response.aiter_raw():
                listening.set()

    calling = asyncio.create_task(caller())
    await (listening.wait() if answering else asyncio.to_thread(wait_for, lambda: server.requests))
    calling.cancel()
    await asyncio.wait([calling])
    assert left.wait(1)


def test_a_quiet_run_is_not_cut_and_comments_pass_while_a_call_is_held(client, lab):
    """microsoft/agent-framework#6941"""
    taken = threading.Semaphore(0)
    run = {"threadId": "t", "runId": "r"}

    def quiet(exchange):
        exchange.start()
        exchange.event({"type": "RUN_STARTED", **run})
        exchange.event({"type": "TOOL_CALL_START", "toolCallId": "c", "toolCallName": "FileRead"})
        for _ in range(3):
            time.sleep(IDLE + 0.2)
            exchange.send(": still here\n\n")
            taken.acquire(timeout=2 * PATIENCE)
        exchange.event({"type": "TOOL_CALL_ARGS", "toolCallId": "c", "delta": '{"path": "a"}'})
        exchange.event({"type": "TOOL_CALL_END", "toolCallId": "c"})
        exchange.event({"type": "RUN_FINISHED", **run})

    offer = RUN | {"tools": [{"name": "FileRead", "description": "", "parameters": {}}]}
    with client.stream("POST", lab.raw(quiet).origin, json=offer, headers=ACCEPT) as response:
        lines = events_of(response)
        assert "RUN_STARTED" in next(lines)
        for _ in range(3):
            assert next(lines) == ": still here"
            taken.release()
        kinds = [event["type"] for event in sse_data("\n".join(lines))]
    assert kinds == ["TOOL_CALL_START", "TOOL_CALL_ARGS", "TOOL_CALL_END", "RUN_FINISHED"]


def test_an_expired_session_is_reported_and_pins_stay(client, lab):
    """agentgateway/agentgateway#3622"""
    server = lab.mcp("2025-11-25")
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}

    def post(session, method, params, **identity):
        message = {"jsonrpc": "2.0", "method": method, "params": params, **identity}
        return client.post(server.url, json=message, headers={**ACCEPT, **session})

    def start():
        session = {"Mcp-Session-Id": post({}, "initialize", hello, id=1).headers["Mcp-Session-Id"]}
        assert post(session, "notifications/initialized", {}).status_code == 202
        return session

    echo = {"name": "echo", "arguments": {"text": "hi"}}
    first = start()
    post(first, "tools/list", {}, id=2)
    httpx.delete(server.url, headers=first, trust_env=False)  # behind the guards' backs
    assert post(first, "tools/call", echo, id=3).status_code == 404

    second = start()
    assert second != first
    assert text_of(rpc_reply(post(second, "tools/call", echo, id=3))) == "hi"
    assert len(server.calls("tools/list")) == 1


@pytest.mark.parametrize(
    "request_", [rpc_request("tools/list"), tool_call("never_listed")], ids=["list", "call"]
)
def test_an_oauth_challenge_passes_and_no_token_is_logged(pair, client, lab, request_):
    """agentgateway/agentgateway#1390. A call to a tool that is not yet known brings the challenge too."""
    challenge = 'Bearer error="invalid_token", resource_metadata="http://127.0.0.1/.well-known/resource"'
    server = lab.raw(lambda exchange: exchange.reply("Sign in", 401, {"WWW-Authenticate": challenge}))
    headers = {**request_["headers"], "Authorization": "Bearer an-expired-token"}
    response = client.post(f"{server.origin}/mcp", json=request_["json"], headers=headers)

    assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, challenge)
    assert response.text == "Sign in"
    assert server.requests[0].header("Authorization") == "Bearer an-expired-token"
    assert not any(b"never_listed" in seen.body for seen in server.requests)
    rules = {record["rule"] for record in pair.ingress.decisions(tool="never_listed")}
    assert rules <= {"guard.referred"}
    assert rules or request_["json"]["method"] == "tools/list"
    for guard in pair.ingress, pair.egress:
        assert "an-expired-token" not in guard.audit_path.read_text() + guard.stderr


def test_a_redirect_goes_to_the_client_and_the_new_request_is_judged_afresh(pair, client, lab):
    """stacklok/toolhive#4453"""
    denied = lab.raw()
    targets = {"/mcp": "/mcp/", "/away": f"http://localhost:{denied.port}/mcp"}

    def redirect(exchange):
        if target := targets.get(exchange.request.target):
            exchange.reply(status=307, headers={"Location": target})
        else:
            exchange.reply({"jsonrpc": "2.0", "id": 1, "result": {"tools": []}})

    server = lab.raw(redirect)
    moved = client.post(f"{server.origin}/mcp", **rpc_request("tools/list"))
    assert (moved.status_code, moved.headers["Location"], len(server.requests)) == (307, "/mcp/", 1)
    assert client.send(moved.next_request).json()["result"] == {"tools": []}
    assert pair.egress.decisions()[-1]["url"] == f"{server.origin}/mcp/"

    away = client.post(f"{server.origin}/away", **rpc_request("tools/list"), follow_redirects=True)
    assert "Refused by npamp-guard" in away.json()["error"]["message"]
    assert denied.connections == 0


def test_a_large_call_is_intact_and_one_past_the_limit_is_told_so(client, server):
    """agentgateway/agentgateway#3578"""
    large = "large " * (1 << 19)
    assert text_of(rpc_reply(client.post(server.url, **tool_call("echo", text=large)))) == large

    request = tool_call("echo", text="padded")
    arrived = len(server.calls())

    def padded_to(size):
        body = json.dumps(request["json"]).encode().ljust(size)
        headers = {**request["headers"], "Content-Type": "application/json"}
        return rpc_reply(client.post(server.url, content=body, headers=headers))

    assert text_of(padded_to(LIMIT)) == "padded"
    refusal = text_of(padded_to(LIMIT + 1))
    assert "limits.body_bytes" in refusal and ("8 MiB" in refusal or str(LIMIT) in refusal.replace(",", ""))
    assert len(server.calls()) == arrived + 1


@pytest.mark.parametrize("streamed", [False, True])
async def test_overlapping_calls_with_one_id_never_cross(pair, lab, streamed):
    callers = 20
    together = threading.Barrier(callers, timeout=PATIENCE)

    def answer_when_all_have_asked(exchange):
        reply = {"jsonrpc": "2.0", "id": 1, "result": {"uri": exchange.request.json["params"]["uri"]}}
        if streamed:
            exchange.start()
        together.wait()
        (exchange.event if streamed else exchange.reply)(reply)

    url = f"{lab.raw(answer_when_all_have_asked).origin}/mcp"
    uris = [f"note://{number}" for number in range(callers)]
    async with pair.client(httpx.AsyncClient) as client:
        requests = [client.post(url, **rpc_request("resources/read", {"uri": uri})) for uri in uris]
        responses = await asyncio.gather(*requests)
    assert [rpc_reply(response)["result"]["uri"] for response in responses] == uris


def test_allowed_denied_and_failed_calls_leave_records_that_differ(pair, client, lab):
    """agentgateway/agentgateway#3178"""
    server = lab.mcp()
    client.post(server.url, **tool_call("read_note", name="plan"))
    client.post(server.url, **tool_call("delete_note", name="plan"))
    server.close()
    client.post(server.url, **tool_call("echo", text="anyone?"))

    def story(tool):
        [decision] = pair.ingress.decisions(url=server.url, tool=tool)
        return decision["decision"], pair.ingress.outcome(decision)["outcome"]

    assert [story(tool) for tool in ("read_note", "delete_note", "echo")] == [
        ("allow", "ok"),
        ("deny", "refused"),
        ("allow", "failed"),
    ]


def test_a_tool_may_take_longer_than_half_a_minute(slow_call):
    """stacklok/toolhive#4061"""
    assert text_of(slow_call.result()) == "Waited."
