import getpass
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.e2e.operating import ASKING, answer, listed, refusal_in, result_of, the_held_call
from tests.harness import call, tool_call, wait_for


@pytest.fixture
def background():
    executor = ThreadPoolExecutor()
    yield executor.submit
    executor.shutdown(wait=False)


@pytest.fixture(scope="module")
def hook(module_lab):
    return module_lab.raw()


@pytest.fixture(scope="module")
def pair(module_lab, hook):
    """Both sides ask for approval, and share one SQLite file."""
    return module_lab.pair(ASKING, state=str(module_lab.folder / "shared"), webhook=hook.origin)


def test_one_approval_releases_one_call_on_both_sides_while_others_go_on(pair, hook, lab, background):
    server = lab.mcp()
    waiting = background(result_of, pair, server, "delete_note", name="plan")
    held = the_held_call(lab, pair.ingress)
    assert (held["tool"], held["rule"]) == ("delete_note", "effects.destructive")
    assert '"name": "plan"' in lab.cli("approvals", "-c", pair.ingress.config_path).stdout
    wait_for(lambda: any(seen.json["id"] == held["id"] for seen in hook.requests), "the webhook")

    result_of(pair, server, "read_note", name="plan")
    assert server.ran == ["read_note"] and not waiting.done()

    assert answer(lab, pair.ingress, "approve", held).returncode == 0
    assert waiting.result()["content"][0]["text"] == "Deleted plan."
    for guard in (pair.ingress, pair.egress):
        last = guard.decisions(tool="delete_note", url=server.url)[-1]
        assert (last["decision"], last["approver"]) == ("allow", f"{getpass.getuser()} (command line)")

    again = background(result_of, pair, server, "delete_note", name="plan")
    second = the_held_call(lab, pair.ingress)
    stale = answer(lab, pair.ingress, "approve", held)
    assert stale.returncode == 2 and "no call with the id" in stale.stderr
    answer(lab, pair.ingress, "deny", second)
    assert "an operator denied it" in refusal_in(again.result())
    assert server.ran == ["read_note", "delete_note"]


def test_an_agents_call_is_asked_about_once_from_reply_to_server(pair, lab, background):
    server, model, app = lab.mcp(), lab.model(), lab.maf(pair)
    run = background(app.agent, call("delete_note", name="agent"), model.url, mcp=server.url, stream=True)
    held = the_held_call(lab, pair.ingress)
    assert held["origin"] == "model" and server.ran == []
    answer(lab, pair.ingress, "approve", held)
    assert "Deleted agent." in run.result().text and server.ran == ["delete_note"]


def test_a_caller_that_left_is_a_no(pair, lab):
    server = lab.mcp()
    with pair.client() as client, client.stream("POST", server.url, **tool_call("delete_note", name="x")):
        held = the_held_call(lab, pair.ingress)
    wait_for(lambda: not listed(lab, pair.ingress, "approvals"), "the call to be withdrawn")
    assert answer(lab, pair.ingress, "approve", held).returncode == 2
    assert server.calls() == []


def test_a_killed_guards_call_never_goes_and_a_timeout_is_a_no(lab, background):
    guard, server = lab.guard(ASKING), lab.mcp()
    waiting = background(result_of, guard, server, "delete_note", name="plan")
    held = the_held_call(lab, guard)
    guard.kill()
    assert isinstance(waiting.exception(), httpx.TransportError)
    answer(lab, guard, "approve", held)  # which may still be taken, while the lease runs out

    guard.start({"limits": {"approval_seconds": 0.5}})
    assert "nobody answered" in refusal_in(result_of(guard, server, "delete_note", name="plan"))
    wait_for(lambda: not listed(lab, guard, "approvals"), "the list to empty")
    assert server.calls() == []


def test_the_command_says_so_where_no_guard_has_run(lab):
    finished = lab.cli("approvals")
    assert finished.returncode == 2 and "no guard has kept state" in finished.stderr
    assert list(lab.folder.iterdir()) == []
