"""`waivers.tcp`, as the policy reads and applies it."""

import pytest

from npamp_guard.policy import PolicyError, load_policy
from npamp_guard.policy.raw_tcp import tcp_call


def policy_with(tmp_path, waived, more=""):
    path = tmp_path / "WARD.md"
    path.write_text(f"## X-Effects\n\n```yaml\ndestructive: allow\nwaivers:\n  tcp: {waived}\n```\n{more}")
    return load_policy(path)


@pytest.mark.parametrize(
    ("destination", "allowed"),
    [
        ("127.0.0.1:6379", True),
        ("[::1]:6379", True),
        ("127.0.0.2:6379", False),
        ("127.0.0.1:6380", False),
        ("eu.db.test:5432", True),
        ("db.test:5432", False),
        ("vault.db.test:5432", False),
        ("cache.test:443", True),
    ],
)
def test_only_a_waived_destination_passes_and_a_deny_rule_wins(tmp_path, destination, allowed):
    network = '\n## Network\n\n```yaml\ndeny: ["*://vault.db.test/**"]\n```\n'
    policy = policy_with(tmp_path, '[LocalHost:6379, "*.db.test:5432", "tcp://cache.test:443"]', network)
    assert policy.decide(tcp_call(destination, "app")).allowed is allowed


def test_a_refusal_gives_the_waiver_to_add(tmp_path):
    verdict = policy_with(tmp_path, "[]").decide(tcp_call("db.test:5432", "app"))
    assert verdict.rule == "waivers.tcp" and 'tcp: ["db.test:5432"]' in verdict.remedy


@pytest.mark.parametrize("entry", ["db.test", "db.test:*", "db.test:70000", "redis://db.test:1", "6379"])
def test_a_bad_entry_names_its_line(tmp_path, entry):
    with pytest.raises(PolicyError, match=r"WARD\.md:6"):
        policy_with(tmp_path, f'["{entry}"]')
