"""A2A through a pair: MAF's client and the SDK's, against a MAF agent behind the SDK's server."""

from pathlib import Path

import httpx
import pytest
from a2a import types
from a2a.client import ClientConfig, ClientFactory
from a2a.utils.errors import A2AError

from tests.harness import effects, rpc_reply, sse_data

CALLER = Path(__file__).parent / "apps" / "a2a_caller.py"
BINDINGS = ["JSONRPC", "HTTP+JSON"]
REFUSED = "Refused by npamp-guard"
NETWORK = '## Network\n\ndeny:\n  - "*://127.0.0.1:*/forbidden/**"\ndefault: allow\n'
FORBIDDEN_WORD = {
    "id": "forbidden-word",
    "match": {"protocol": "a2a", "effect": "non_idempotent_write"},
    "when": 'has(args.message) && args.message.parts[0].text == "forbidden"',
    "decision": "deny",
}


@pytest.fixture(scope="module")
def shared_host(module_lab):
    return module_lab.a2a()


@pytest.fixture
def host(shared_host):
    shared_host.requests.clear()
    return shared_host


@pytest.fixture(scope="module")
def pair(module_lab, shared_host, stock):
    """The egress decides, and the ingress has to word its refusals."""
    return module_lab.pair(
        effects(destructive="allow"),
        egress_policy=effects(destructive="deny", rules=[FORBIDDEN_WORD]) + NETWORK,
        # mitmdump takes two listeners at 127.0.0.1:0 for one address.
        ingress={"reverse": [{"listen": "127.0.0.2:0", "to": shared_host.origin}]},
        stock=stock,
    )


@pytest.fixture(scope="module")
def app(module_lab, pair, maf_version):
    return module_lab.maf(pair, maf_version)


@pytest.fixture(params=BINDINGS)
async def client(request, pair, host):
    async with pair.client(httpx.AsyncClient) as http:
        config = ClientConfig(streaming=False, httpx_client=http, supported_protocol_bindings=[request.param])
        yield ClientFactory(config).create(host.card)


async def finished_task(client):
    message = types.Message(message_id="m", role=types.Role.ROLE_USER, parts=[types.Part(text="hi")])
    [response] = [each async for each in client.send_message(types.SendMessageRequest(message=message))]
    return response.task


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("binding", BINDINGS)
def test_allowed_then_denied_then_allowed(app, pair, host, binding, stream):
    prompts = ["one", "forbidden", "two"]
    before, refusal, after = app.call(
        CALLER, "converse", origin=host.origin, binding=binding, stream=stream, prompts=prompts
    )
    assert (before, after) == ("ECHO: one", "ECHO: two")
    assert refusal.startswith("raised: ") and "forbidden-word" in refusal
    assert not host.saw("forbidden")
    record = pair.egress.decisions()[-1]
    assert (record["protocol"], record["effect"]) == ("a2a", "non_idempotent_write")


async def test_tasks(pair, client):
    task = await finished_task(client)
    already = len(pair.egress.decisions())

    assert await client.get_task(types.GetTaskRequest(id=task.id)) == task
    assert task.id in [each.id for each in (await client.list_tasks(types.ListTasksRequest())).tasks]
    assert (await client.get_extended_agent_card(types.GetExtendedAgentCardRequest())).name == "helper"
    with pytest.raises(types.TaskNotCancelableError):  # the server's own error, as it sent it
        await client.cancel_task(types.CancelTaskRequest(id=task.id))

    assert [(record["method"], record["effect"]) for record in pair.egress.decisions()[already:]] == [
        ("GetTask", "read_only"),
        ("ListTasks", "read_only"),
        ("GetExtendedAgentCard", "read_only"),
        ("CancelTask", "non_idempotent_write"),
    ]


async def test_the_network_rules_judge_a_push_url(client, host):
    task = await finished_task(client)

    def push(name):
        config = types.TaskPushNotificationConfig(id=name, task_id=task.id, url=f"{host.origin}/{name}/hook")
        return client.create_task_push_notification_config(config)

    with pytest.raises(A2AError, match=REFUSED):
        await push("forbidden")
    await push("allowed")
    with pytest.raises(A2AError, match=REFUSED):  # deleting one is destructive
        await client.delete_task_push_notification_config(
            types.DeleteTaskPushNotificationConfigRequest(task_id=task.id, id="allowed")
        )

    request = types.ListTaskPushNotificationConfigsRequest(task_id=task.id)
    kept = await client.list_task_push_notification_configs(request)
    assert [config.id for config in kept.configs] == ["allowed"]
    assert not host.saw("forbidden")


async def test_a_push_url_inside_a_message_is_judged_too(client, host):
    config = types.TaskPushNotificationConfig(url=f"{host.origin}/forbidden/hook")
    request = types.SendMessageRequest(
        message=types.Message(message_id="m", role=types.Role.ROLE_USER, parts=[types.Part(text="hi")]),
        configuration=types.SendMessageConfiguration(task_push_notification_config=config),
    )
    with pytest.raises(A2AError, match=REFUSED):
        await anext(client.send_message(request))
    assert host.requests == []


def test_the_method_names_of_version_0_3(pair, host):
    def say(text):
        return {
            "message": {
                "kind": "message",
                "messageId": "m",
                "role": "user",
                "parts": [{"kind": "text", "text": text}],
            }
        }

    with pair.client() as http:

        def post(method, params):
            message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            return http.post(f"{host.origin}/rpc/v1", json=message)

        task = post("message/send", say("hi")).json()["result"]
        assert task["status"]["state"] == "completed"
        for method in "message/send", "message/stream":
            assert "forbidden-word" in rpc_reply(post(method, say("forbidden")))["error"]["message"]
        assert (
            sse_data(post("message/stream", say("hi")).text)[-1]["result"]["status"]["state"] == "completed"
        )

        push = {"taskId": task["id"], "pushNotificationConfig": {"url": f"{host.origin}/forbidden/hook"}}
        assert REFUSED in post("tasks/pushNotificationConfig/set", push).json()["error"]["message"]
        assert post("tasks/get", {"id": task["id"]}).json()["result"]["id"] == task["id"]

    record = pair.egress.decisions()[-1]
    assert (record["protocol"], record["effect"]) == ("a2a", "read_only")
    assert not host.saw("forbidden")


def test_calls_are_recognised_by_their_body_when_the_card_is_at_an_unusual_path(app, pair, lab):
    path = "/agents/billing.json"
    host = lab.a2a(path)
    refusal, answer = app.call(
        CALLER,
        "converse",
        origin=host.origin,
        card_path=path,
        binding="JSONRPC",
        stream=False,
        prompts=["forbidden", "hi"],
    )
    assert "forbidden-word" in refusal and answer == "ECHO: hi"
    assert {record["protocol"] for record in pair.egress.decisions(url=f"{host.origin}/rpc/v1")} == {"a2a"}


def test_in_reverse_mode_the_card_leads_back_through_the_guard(pair, host, lab):
    unproxied, door = lab.maf(None), pair.ingress.reverse_url()
    for binding in BINDINGS:
        refusal, answer = unproxied.call(
            CALLER, "converse", origin=door, binding=binding, stream=True, prompts=["forbidden", "hi"]
        )
        assert "forbidden-word" in refusal and answer == "ECHO: hi"
    assert not host.saw("forbidden")

    with pair.client(proxy=None, headers={"A2A-Version": "1.0"}) as http:
        extended = {"jsonrpc": "2.0", "id": 1, "method": "GetExtendedAgentCard", "params": {}}
        for card in http.get(f"{door}/rest/extendedAgentCard"), http.post(f"{door}/rpc/v1", json=extended):
            assert f"{door}/rpc/v1" in card.text and host.origin not in card.text


def test_through_a_proxy_the_card_is_untouched(pair, host):
    url = f"{host.origin}/.well-known/agent-card.json"
    with pair.client() as proxied, pair.client(proxy=None) as direct:
        assert proxied.get(url).content == direct.get(url).content


def test_a_signed_card_is_left_alone_with_a_warning(pair, host, request):
    host.card.signatures.add(protected="e30", signature="c2lnbmVk")
    request.addfinalizer(lambda: host.card.ClearField("signatures"))
    path = "/.well-known/agent-card.json"
    with pair.client(proxy=None) as http:
        assert http.get(pair.ingress.reverse_url() + path).content == http.get(host.origin + path).content
    assert "signed" in pair.ingress.stderr
