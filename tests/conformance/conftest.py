"""Whole guards, met by a peer that shares no Bridge code with them."""

from types import SimpleNamespace

import pytest

from tests.harness import DEFAULT
from tests.harness.guards import ANY_PORT, LOOPBACK
from tests.tunnel.stranger import Strangers, Tap


@pytest.fixture
async def strangers():
    made = Strangers()
    yield made
    await made.close()


@pytest.fixture
def egress_for(lab, strangers):
    """An egress with these backends, and the association of a standard peer with it."""

    async def start(backends, policy=DEFAULT, env=None, **peer):
        admitted = {"name": "stranger", "key": strangers.key, "kind": "standard", **peer}
        section = {"listen": ANY_PORT, "peers": [admitted], "upstreams": LOOPBACK, "backends": backends}
        guard = lab.serve({"egress": section}, policy, env=env)
        width = peer.get("protocol_id_octets", 1)
        return guard, await strangers.dial(guard.address("egress"), guard.key, width=width)

    return start


@pytest.fixture
async def tapped(lab):
    """A pair of guards, and the frames that pass between them."""
    tap = Tap()

    async def start(policy=DEFAULT, egress_policy=None, **peer):
        admitted = {"name": "ingress", "key": tap.key, **peer}
        section = {"listen": ANY_PORT, "peers": [admitted], "upstreams": LOOPBACK}
        far = lab.serve({"egress": section}, egress_policy or policy)
        entry = await tap.join(far.address("egress"), far.key) | peer | {"keepalive_seconds": 0}
        near = lab.guard(policy, ingress={"peers": [entry]}, link={"dial_seconds": 30})
        return SimpleNamespace(ingress=near, egress=far, tap=tap)

    yield start
    await tap.close()
