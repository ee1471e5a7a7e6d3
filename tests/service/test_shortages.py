"""A guard that is short of descriptors or memory for a while."""

import contextlib
import resource
from pathlib import Path

import httpx

from tests.harness import ALLOW_ALL, wait_for
from tests.harness.guards import ANY_PORT


@contextlib.contextmanager
def limited(guard, kind, to):
    before = resource.prlimit(guard.process.pid, kind)
    resource.prlimit(guard.process.pid, kind, (to, before[1]))
    yield
    resource.prlimit(guard.process.pid, kind, before)


def test_edits_made_without_descriptors_are_taken_up_afterwards(lab):
    pair, server = lab.pair(ALLOW_ALL), lab.raw()
    with limited(pair.egress, resource.RLIMIT_NOFILE, 0):
        pair.egress.configure({"egress": {"peers": []}})
        pair.egress.write_policy("## X-Effects\n\nrules: [{when: 'size(tool) > 9', decision: deny}]\n")
        wait_for(lambda: pair.egress.stderr.count("Too many open files") >= 2, "both reloads to fail")
    wait_for(lambda: pair.egress.records(kind="peers_reloaded"), "the peers")
    wait_for(lambda: pair.egress.records(kind="policy_reloaded"), "the policy")
    with pair.client() as client:
        assert client.get(server.origin).status_code == 502 and server.requests == []


def test_a_guard_is_not_ready_while_it_is_out_of_memory(lab):
    guard, server = lab.guard(ALLOW_ALL, health={"listen": ANY_PORT}), lab.raw()

    def readiness():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{guard.address('health')}/readyz", trust_env=False).text
        return ""

    assert readiness() == "ready\n"
    mapped = int(Path(f"/proc/{guard.process.pid}/statm").read_text().split()[0]) * resource.getpagesize()
    with limited(guard, resource.RLIMIT_AS, mapped + (4 << 20)):
        wait_for(lambda: "out of memory" in readiness(), "the truth")
    wait_for(lambda: readiness() == "ready\n", "recovery")
    assert guard.decisions() == []  # its probe of itself is no call
    with guard.client() as client:
        assert client.get(server.origin).is_success
