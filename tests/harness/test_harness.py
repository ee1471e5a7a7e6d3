"""The hosts and apps work with no guard between them, so a failure behind a guard is the guard's."""

import ssl

import httpx
import pytest

from tests.harness import call, rpc_reply, then, together, tool_call


@pytest.fixture(scope="module")
def app(module_lab, maf_version):
    return module_lab.maf(None, maf_version)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_an_agent_runs_what_the_model_asks_for(app, lab, api, stream):
    server = lab.mcp()
    prompt = then(together(call("FileRead", path="a"), call("read_note", name="plan")), call("tidy_up"))
    run = app.agent(prompt, lab.model().url, api=api, stream=stream, mcp=server.url)
    assert run.text == "SAW: read a | Ship on Friday. | All tidy."
    assert run.ran == [["FileRead", "a"]]
    assert server.ran == ["read_note", "tidy_up"]


def test_an_older_server_makes_the_client_open_a_session(app, lab):
    server = lab.mcp("2025-11-25")
    assert app.call_tools(server.url, ("echo", {"text": "hi"})) == ["hi"]
    assert len(server.calls("initialize")) == 1


def test_a_call_by_hand_needs_no_session(lab):
    reply = rpc_reply(httpx.post(lab.mcp().url, **tool_call("echo", text="hi"), trust_env=False))
    assert reply["result"]["content"][0]["text"] == "hi"


def test_the_raw_server_speaks_tls(lab):
    authority = lab.authority()
    server = lab.raw(tls=authority.context())
    trust = ssl.create_default_context(cafile=authority.path)
    assert httpx.put(f"{server.origin}/a?b", content="c", verify=trust, trust_env=False).text == "ok"
    assert [(seen.method, seen.target, seen.body) for seen in server.requests] == [("PUT", "/a?b", b"c")]


def test_the_relay_captures_stalls_and_cuts(lab):
    def stream_for_ever(exchange):
        exchange.start()
        exchange.event("first")
        exchange.caller_left()

    relay = lab.relay(lab.raw(stream_for_ever).address)
    with httpx.stream("GET", f"http://{relay.address}/asked", trust_env=False) as response:
        pieces = response.iter_raw()
        assert next(pieces) == b"data: first\n\n"
        assert b"/asked" in relay.captured and b"first" in relay.captured
        relay.cut()
        with pytest.raises(httpx.RemoteProtocolError):
            next(pieces)
    relay.stall()
    with pytest.raises(httpx.ReadTimeout):
        httpx.get(f"http://{relay.address}/", timeout=httpx.Timeout(60, read=0.2), trust_env=False)
