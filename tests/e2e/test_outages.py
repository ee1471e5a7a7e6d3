"""When the server or the peer is down, no client hangs, and none is led to repeat a write."""

import contextlib
import json
from pathlib import Path

import httpx
import pytest

from tests.harness import ALLOW_ALL, wait_for
from tests.harness.maf import AppError

A2A_CALLER = Path(__file__).parent / "apps" / "a2a_caller.py"
ADD = ("add_note", {"name": "plan", "text": "!"})


@pytest.fixture(scope="module")
def pair(module_lab):
    return module_lab.pair(ALLOW_ALL, tapped=True, limits={"connect_seconds": 3})


@pytest.fixture(scope="module")
def app(module_lab, pair, maf_version):
    return module_lab.maf(pair, maf_version)


@pytest.fixture(autouse=True)
def link_is_up(pair, lab):
    """An earlier test may have cut it."""
    server = lab.raw()
    with pair.client() as client:
        wait_for(lambda: client.get(server.origin).is_success, "the link")


@pytest.fixture(params=["server", "link"])
def fail(request, pair):
    """Ends an exchange whose request has arrived, by cutting the one or the other."""

    def fail(exchange):
        if request.param == "link":
            pair.link.cut()
            exchange.caller_left()
        exchange.cut()

    return fail


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_model_call_that_may_have_run_is_not_repeated(app, lab, fail, api, stream):
    server = lab.raw(fail)
    with pytest.raises(AppError, match="npamp-guard"):
        app.agent("hello", f"{server.origin}/v1", api=api, stream=stream)
    assert len(server.requests) == 1


@pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])
@pytest.mark.parametrize("cut", ["server", "link"])
def test_a_tool_call_that_may_have_run_is_not_repeated(app, pair, lab, revision, cut):
    server = lab.mcp(revision)
    door = lab.relay(server.address)

    @server.server.tool()
    async def charge() -> str:
        server.ran.append("charge")
        (pair.link if cut == "link" else door).cut()
        return "charged"

    [result] = app.call_tools(f"http://{door.address}/mcp", ("charge", {}))
    assert result.startswith("raised: ") and "npamp-guard" in result
    assert server.ran == ["charge"]


@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
@pytest.mark.parametrize("when", ["before the reply", "mid-stream"])
def test_a_cut_a2a_exchange_raises(app, lab, fail, binding, when):
    def agent(exchange):
        if exchange.request.method == "GET":
            interface = {"url": f"{server.origin}/a2a", "protocolBinding": binding, "protocolVersion": "1.0"}
            card = {"name": "a", "supportedInterfaces": [interface], "capabilities": {"streaming": True}}
            return exchange.reply(card)
        if when == "mid-stream":
            event = {"task": {"id": "t", "contextId": "c", "status": {"state": "TASK_STATE_WORKING"}}}
            if binding == "JSONRPC":
                event = {"jsonrpc": "2.0", "id": exchange.request.json["id"], "result": event}
            exchange.start()
            exchange.event(event)
        return fail(exchange)

    server = lab.raw(agent)
    [answer] = app.call(
        A2A_CALLER, "converse", origin=server.origin, binding=binding, stream=True, prompts=["hi"]
    )
    assert answer.startswith("raised: ") and "npamp-guard" in answer
    assert [seen.method for seen in server.requests] == ["GET", "POST"]


@pytest.mark.parametrize("kind", ["text/event-stream", "application/octet-stream"])
def test_a_cut_download_does_not_look_complete(pair, lab, fail, kind):
    def half(exchange):
        exchange.start(headers={"Content-Type": kind})
        exchange.event(json.dumps("half"))
        wait_for(lambda: received)
        fail(exchange)

    received = []
    with (
        pair.client() as client,
        client.stream("GET", lab.raw(half).origin) as response,
        pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)),
    ):
        for piece in response.iter_raw():
            received.append(piece)
    assert received == [b'data: "half"\n\n']


def test_a_write_on_a_connection_that_the_server_has_closed_goes_once(pair, lab):
    def answer_and_close(exchange):
        exchange.reply("ok")
        exchange.cut()

    server = lab.raw(answer_and_close)
    with pair.client() as client:
        statuses = [client.post(server.origin, content=str(number)).status_code for number in range(10)]
    served = [str(number).encode() for number, status in enumerate(statuses) if status == 200]
    assert served and [seen.body for seen in server.requests] == served


@pytest.mark.parametrize("down", ["server", "peer"])
def test_apps_get_an_error_while_it_is_down_and_service_returns(app, pair, lab, down):
    server, model = lab.mcp(), lab.model()
    doors = [lab.relay(server.address), lab.relay(model.address)]
    mcp_url, model_url = f"http://{doors[0].address}/mcp", f"http://{doors[1].address}/v1"
    closed = lab.raw()
    closed.close()
    broken = {door: door.target for door in (doors if down == "server" else [pair.link])}

    with contextlib.ExitStack() as outage:
        for relay, target in broken.items():
            outage.callback(setattr, relay, "target", target)
            relay.target = closed.address
            relay.cut()
        with pytest.raises(AppError, match="npamp-guard"):
            app.agent("hello", model_url)
        with pytest.raises(AppError, match="npamp-guard"):
            app.call_tools(mcp_url, ADD)
    assert server.requests == model.requests == []

    with pair.client() as client:
        wait_for(lambda: client.get(f"{model_url}/nothing").status_code == 404, "service to return")
    assert app.call_tools(mcp_url, ADD) == ["Added to plan."]
    assert server.ran == ["add_note"]
