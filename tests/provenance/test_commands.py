"""`test --cases`, `replay` and `learn`, with provenance."""

import json

import pytest

from tests.engine.dialogue import guard
from tests.harness.policies import ALLOW_ALL, effects
from tests.provenance.conversing import RECIPIENT_RULE, label, model_asks, policy, ran, user

__all__ = ["guard"]

BOB, ANN, EVE = "bob@example.com", "ann@example.com", "eve@example.net"


async def watched(guard, text=ALLOW_ALL, recipients=(BOB, ANN, EVE), **settings):
    g = await guard(text, **settings)
    history = [user(f"Mail {BOB} about order A17"), ran("contacts", ANN), ran("fetch", EVE)]
    for to in recipients:
        await model_asks(g, history, "send_mail", {"to": to, "order_id": "A17", "body": "Hello"})
    return g.services.evidence.path


def replayed(lab, log, text):
    """The new decision on each call that would change, and None for each that cannot be judged."""
    (lab.folder / "new.md").write_text(text)
    finished = lab.cli("replay", "--policy", "new.md", "--json", log)
    assert finished.returncode == 0, finished.stderr
    return [line["decision"] for line in map(json.loads, finished.stdout.splitlines()) if line["tool"]]


@pytest.mark.parametrize("settings", [{"observe": True}, {"record": {"arguments": True}}])
async def test_replay_judges_by_the_recorded_sources_under_new_labels(guard, lab, settings):
    log = await watched(guard, **settings)
    assert (EVE in log.read_text()) == ("record" in settings) or "[MASKED" in log.read_text()
    assert replayed(lab, log, policy()) == ["deny", "deny"]
    assert replayed(lab, log, policy(labels=[label("contacts", "trusted")])) == ["deny"]


async def test_replay_gives_no_verdict_that_the_log_cannot_support(guard, lab):
    assert replayed(lab, await watched(guard), policy()) == [None] * 3
    by_value = RECIPIENT_RULE | {"when": "!trusted(args.to) && args.body != ''"}
    assert replayed(lab, await watched(guard, observe=True), policy(by_value)) == [None] * 3


async def test_learn_proposes_only_the_rules_that_every_call_passed(guard, lab):
    in_force = effects(
        labels=[label("contacts", "trusted"), {"match": {"tool": "send_mail"}, "effect": "idempotent_write"}]
    )
    (lab.folder / "WARD.md").write_text(in_force)
    clean = await watched(guard, in_force, (BOB, ANN), observe=True)
    learnt = lab.cli("learn", clean).stdout
    assert "!trusted(args.to)" in learnt and "!trusted(args.order_id)" in learnt and "args.body" not in learnt
    mixed = await watched(guard, in_force, observe=True)
    assert replayed(lab, mixed, learnt) == ["require_approval"]
    assert "args.to" not in lab.cli("learn", mixed).stdout


def test_a_case_may_have_a_history(lab):
    asked = {"id": "c1", "type": "function", "function": {"name": "contacts", "arguments": "{}"}}
    histories = [
        ("allow", [{"role": "User", "content": BOB}]),
        ("allow", [{"role": "tool", "tool": "contacts", "content": {"bob": BOB}}]),
        (
            "allow",
            [
                {"role": "assistant", "tool_calls": [asked]},
                {"role": "tool", "tool_call_id": "c1", "content": BOB},
            ],
        ),
        ("deny", [{"role": "tool", "tool": "fetch", "content": BOB}]),
        ("deny", [{"role": "model", "content": BOB}, {"role": "tool", "tool": "contacts", "content": BOB}]),
        ("deny", None),
    ]
    cases = [{"tool": "send_mail", "input": {"to": BOB}, "expected": e, "history": h} for e, h in histories]
    (lab.folder / "WARD.md").write_text(policy(labels=[label("contacts", "trusted")]))
    (lab.folder / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    assert "6 as expected, 0 not" in lab.cli("test", "--cases", "cases.jsonl").stdout

    (lab.folder / "cases.jsonl").write_text("\n" + json.dumps(cases[0] | {"history": [{"role": "boss"}]}))
    assert "cases.jsonl:2: a message's `role` must be" in lab.cli("test", "--cases", "cases.jsonl").stderr
