"""An explicit `npamp-guard stdio` joins the run that it is in."""

import shlex

import pytest

from tests.harness import DEFAULT, effects
from tests.harness.guards import COMMAND
from tests.stdio.sessions import SmallServer, answers, audit_of, calls

CALLS = calls(("echo", "hello"), ("wipe", "all"))
WRAP = *COMMAND, "stdio"


@pytest.fixture
def server(lab):
    (lab.folder / "chosen.md").write_text(DEFAULT)
    return SmallServer(lab.folder / "journal")


def run(lab, *words):
    finished = lab.cli("run", "--policy", "chosen.md", *words, input=CALLS)
    assert finished.returncode == 0, finished.stderr
    return answers(finished.stdout), finished.stderr


def test_with_no_environment_it_still_has_the_runs_policy_log_and_summary(lab, server):
    stripped = shlex.join(["env", "-i", *WRAP, "--name", "notes", "--observe", "--", *server.command])
    (hello, refusal), said = run(lab, "--", "sh", "-c", f"{stripped}; exit")
    assert hello == "hello" and "effects.destructive" in refusal and server.called == ["echo"]
    assert "1 refused" in said
    assert {each["server"] for each in audit_of(lab.folder)} == {"stdio:notes"}
    assert "wipe" in lab.cli("trace").stdout


def test_it_observes_when_the_run_does(lab, server):
    replies, said = run(lab, "--observe", "--", *WRAP, "--policy", "chosen.md", "--", *server.command)
    assert replies == ["hello", "all"] and "would refuse mcp wipe" in said


def test_wrapped_twice_a_call_is_judged_once(lab, server):
    run(lab, "--", *WRAP, "--", *WRAP, "--", *server.command)
    assert [each["decision"] for each in audit_of(lab.folder) if each["tool"] == "echo"] == ["allow"]


def test_a_policy_of_its_own_holds_as_well_as_the_runs(lab, server):
    rule = {"id": "no-echo", "match": {"tool": "echo"}, "decision": "deny"}
    (lab.folder / "own.md").write_text(effects(destructive="allow", rules=[rule]))
    (by_its_own, by_the_run), _ = run(lab, "--", *WRAP, "--policy", "own.md", "--", *server.command)
    assert "no-echo" in by_its_own and "effects.destructive" in by_the_run and server.called == []
