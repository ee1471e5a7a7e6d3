import json
import sys

import pytest

from tests.e2e.operating import refusal_in, result_of
from tests.harness import ALLOW_ALL, DEFAULT, call, rpc_reply, then, tool_call, wait_for


def limits(text):
    return f"{ALLOW_ALL}## Behavioral Limits\n\n{text}\n"


def incidents(*actions):
    return f"{DEFAULT}## Incident Response\n\nonViolation: [{', '.join(actions)}]\nseverityThreshold: low\n"


@pytest.mark.parametrize("shared", [True, False], ids=["one store", "a store each"])
def test_a_call_seen_in_a_reply_and_as_mcp_on_both_sides_counts_once(lab, shared):
    pair = lab.pair(limits("maxToolCalls: 2"), state=str(lab.folder / "shared") if shared else "state")
    server, model = lab.mcp(), lab.model()
    same = call("add_note", name="plan", text="!")
    run = lab.maf(pair).agent(then(same, same, same), model.url, mcp=server.url)
    assert server.ran == ["add_note", "add_note"]
    assert "limits.max_tool_calls" in run.text


def test_the_rounds_of_one_mcp_call_count_once(lab):
    pair, server = lab.pair(limits("maxToolCalls: 2")), lab.mcp()
    first = tool_call("ask_person")
    first["json"]["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"] = {
        "elicitation": {"form": {}}
    }
    with pair.client() as client:
        for _ in range(2):
            asked = rpc_reply(client.post(server.url, **first))["result"]
            answers = {
                key: {"action": "accept", "content": {"name": "you"}} for key in asked["inputRequests"]
            }
            params = first["json"]["params"] | {
                "requestState": asked["requestState"],
                "inputResponses": answers,
            }
            client.post(server.url, headers=first["headers"], json=first["json"] | {"params": params})
        assert "limits.max_tool_calls" in refusal_in(rpc_reply(client.post(server.url, **first))["result"])
    assert server.ran == ["ask_person", "ask_person"]


def test_cost_is_counted_from_replies_and_an_unpriced_model_is_refused(lab):
    guard = lab.guard(limits("maxCostUSD: 1"), prices={"small": {"input": 2, "output": 10}})
    usage = {"prompt_tokens": 200_000, "completion_tokens": 20_000}  # $0.60
    message = {"role": "assistant", "content": "Hello."}
    reply = {"object": "chat.completion", "choices": [{"index": 0, "message": message}], "usage": usage}
    model = lab.raw(lambda exchange: exchange.reply(reply))
    with guard.client() as client:
        url, ask = f"{model.origin}/v1/chat/completions", [{"role": "user", "content": "Hi."}]
        answers = [
            client.post(url, json={"model": name, "messages": ask}) for name in ("large", *["small"] * 3)
        ]
    assert [answer.status_code for answer in answers] == [403, 200, 200, 403]
    assert "has no price" in answers[0].text and "limits.max_cost_usd" in answers[3].text
    assert len(model.requests) == 2


def test_a_violation_alerts_and_blocks_the_session_across_a_restart(lab):
    hook, server = lab.raw(), lab.mcp()
    guard = lab.guard(incidents("alert", "block_further"), webhook=hook.origin)
    result_of(guard, server, "read_note", name="plan")
    refusal_in(result_of(guard, server, "delete_note", name="plan"))
    [alert] = wait_for(lambda: hook.requests, "the alert")
    assert (alert.json["event"], alert.json["tool"]) == ("incident", "delete_note")
    guard.restart()
    assert "incident.blocked" in refusal_in(result_of(guard, server, "read_note", name="plan"))
    assert server.ran == ["read_note"]
    assert [record["actions"] for record in guard.records(kind="incident")] == [["alert", "block"]]


_STUBBORN_APP = """
import json, sys, time, httpx
httpx.post(sys.argv[1], timeout=60, **json.loads(sys.argv[2]))
time.sleep(100)
print("still here")
"""


def test_terminate_ends_the_child_under_run(lab):
    server = lab.mcp()
    (lab.folder / "WARD.md").write_text(incidents("terminate"))
    request = json.dumps(tool_call("delete_note", name="plan"))
    finished = lab.cli("run", "--", sys.executable, "-c", _STUBBORN_APP, server.url, request)
    assert finished.returncode != 0 and finished.stdout == ""
    assert "orders termination" in finished.stderr and server.calls() == []
    assert "delete_note" in lab.cli("tools").stdout  # without -c, where `run` keeps its state
