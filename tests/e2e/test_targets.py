"""A call whose arguments reach a denied path or URL never arrives, whatever else they could mean."""

import pytest

from tests.harness import ALLOW_ALL, rpc_reply, tool_call

DENYING = (
    "## Filesystem\ndeny:\n  - read: /srv/keys/**\n  - delete: /data/**\ndefault: allow\n"
    '## Network\ndeny: ["*://blocked.example/**"]\ndefault: allow\n'
)


@pytest.fixture(scope="module")
def pair(module_lab):
    return module_lab.pair(ALLOW_ALL + DENYING)


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("write_and_exec", {"path": "a.sh", "code": "rm -rf /data"}),
        ("save_and_run", {"path": "a.py", "code": "open('/srv/keys/a')"}),
        ("dump_file", {"path": "/srv/keys/a"}),
        ("export_file", {"path": "/srv/keys/a"}),
        ("summarise", {"path": "/srv/keys/a", "mode": "w"}),
        ("summarise", {"path": "/srv/keys/a", "action": "dump"}),
        ("read_file", {"which": "git@a:/../../srv/keys/a"}),
        ("run_process", {"binary": "https://blocked.example/a", "args": ["-x"]}),
    ],
)
def test_one_reading_of_an_argument_hides_no_other(pair, lab, tool, arguments):
    server = lab.raw()
    with pair.client() as client:
        answer = client.post(f"{server.origin}/mcp", **tool_call(tool, **arguments))
    assert not any(b"tools/call" in seen.body for seen in server.requests)
    assert any(rule in str(rpc_reply(answer)) for rule in ("filesystem.deny", "network.deny"))
