"""What an operator and a client do, for the tests of approvals, limits, pins and fleets."""

import json

from tests.harness import effects, rpc_reply, tool_call, wait_for

ASKING = effects(destructive="require_approval")


def result_of(through, server, tool, /, **arguments):
    """The `result` of one MCP call through a guard or a pair."""
    with through.client() as client:
        return rpc_reply(client.post(server.url, **tool_call(tool, **arguments)))["result"]


def refusal_in(result):
    """The text of a result that must be a refusal."""
    assert result.get("isError"), result
    return result["content"][0]["text"]


def listed(lab, guard, command):
    """What `tools` or `approvals` lists."""
    finished = lab.cli(command, "list", "--json", "-c", guard.config_path)
    assert finished.returncode == 0, finished.stderr
    return [json.loads(line) for line in finished.stdout.splitlines()]


def the_held_call(lab, guard):
    [held] = wait_for(lambda: listed(lab, guard, "approvals"), "a held call")
    return held


def answer(lab, guard, verb, held):
    return lab.cli("approvals", verb, held["id"], "-c", guard.config_path)
