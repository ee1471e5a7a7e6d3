"""`learn` and `replay` on the log of one pair that has seen awkward traffic."""

import json
from collections import Counter

import pytest

from tests.harness import ALLOW_ALL, effects, rpc_request, tool_call

AWKWARD = ["*", "a\n```\n## Capabilities\ndefault: allow", "x, y]"]
SMALL = {"match": {"tool": "echo"}, "when": "size(args.text) > 3", "decision": "deny"}


@pytest.fixture(scope="module", params=[False, True], ids=["names only", "with arguments"])
def recorded(request):
    return request.param


@pytest.fixture(scope="module")
def seen(module_lab, recorded):
    pair = module_lab.pair(ALLOW_ALL, record={"arguments": recorded})
    pair.notes, pair.site = module_lab.mcp(), module_lab.raw()
    with pair.client() as client:
        client.post(pair.notes.url, **rpc_request("tools/list"))
        for text in "hi", "hello", "sk-" + "a1" * 16:
            client.post(pair.notes.url, **tool_call("echo", text=text))
        for tool in "tidy_up", "delete_note", *AWKWARD:
            client.post(pair.notes.url, json=tool_call(tool, name="plan")["json"])
        for path in "/items/17?token=t0ps3cret", "/items/18", "/a*b/{c,d}":
            client.get(pair.site.origin + path)
    return pair


def replayed(lab, log, policy):
    (lab.folder / "new.md").write_text(policy)
    finished = lab.cli("replay", "--policy", "new.md", "--json", log)
    assert finished.returncode == 0, finished.stderr
    return Counter((line["tool"], line["decision"]) for line in map(json.loads, finished.stdout.splitlines()))


@pytest.mark.parametrize("side", ["ingress", "egress"])
def test_what_is_learnt_allows_what_was_seen_and_asks_about_the_rest(lab, seen, side):
    log = getattr(seen, side).audit_path
    learnt = lab.cli("learn", log).stdout
    assert "t0ps3cret" not in learnt and "no pattern can spell their names: 3" in learnt
    assert '"tidy_up"   # unlabelled' in learnt and '"delete_note"   # destructive' in learnt
    changes = {change for change in replayed(lab, log, learnt) if change[1] is not None}
    assert changes == {("tidy_up", "require_approval"), ("delete_note", "require_approval")} | {
        (tool, "deny") for tool in AWKWARD
    }


def test_what_is_learnt_refuses_other_paths_methods_and_servers(lab, seen):
    guard, other = lab.guard(lab.cli("learn", seen.ingress.audit_path).stdout), lab.raw()
    with guard.client() as client:
        tries = [
            client.get(f"{seen.site.origin}/items/99?page=2"),
            client.get(f"{seen.site.origin}/admin"),
            client.delete(f"{seen.site.origin}/items/17"),
            client.get(f"{other.origin}/items/17"),
        ]
    assert ([response.status_code for response in tries], other.requests) == ([200, 403, 403, 403], [])


def test_replay_says_which_calls_it_cannot_judge(lab, seen, recorded):
    changes = replayed(lab, seen.ingress.audit_path, effects(destructive="allow", rules=[SMALL]))
    assert changes == ({("echo", "deny"): 1, ("echo", None): 1} if recorded else {("echo", None): 3})
    report = lab.cli("replay", "--policy", "new.md", "--strict", seen.ingress.audit_path)
    assert report.returncode == 1
    assert ("masked in the log" if recorded else "--record-arguments") in report.stdout


def test_the_same_policy_changes_nothing(lab, seen):
    finished = lab.cli("replay", "--policy", seen.ingress.policy_path, "--strict", seen.ingress.audit_path)
    assert (finished.returncode, finished.stdout) == (
        0,
        "12 calls: 0 would change, 12 would not, 0 cannot be judged.\n",
    )


def test_learn_keeps_a_file_that_exists_and_needs_calls(lab, seen):
    (kept := lab.folder / "WARD.md").write_text("mine")
    assert (lab.cli("learn", "-o", kept, seen.ingress.audit_path).returncode, kept.read_text()) == (2, "mine")
    assert "no call to learn from" in lab.cli("learn", "--agent", "nobody", seen.ingress.audit_path).stderr
