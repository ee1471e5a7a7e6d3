"""Two ingress and two egress replicas on one real Redis server."""

import contextlib
import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx
import pytest

from tests.e2e.operating import ASKING, answer, refusal_in, result_of, the_held_call
from tests.harness import PATIENCE, rpc_reply, rpc_request, tool_call, wait_for
from tests.harness.guards import ANY_PORT, LOOPBACK
from tests.state.stores import RedisServer

TOOLS = [
    {"name": "write", "inputSchema": {}, "annotations": {"readOnlyHint": False, "destructiveHint": False}},
    {"name": "delete", "inputSchema": {}, "annotations": {"readOnlyHint": False, "destructiveHint": True}},
]
BUDGET = "## Behavioral Limits\n\nmaxToolCalls: 100\n"


@dataclass
class Fleet:
    redis: RedisServer
    ingresses: list
    egresses: list

    @property
    def guards(self):
        return self.ingresses + self.egresses

    def enforce(self, policy):
        """From an empty store."""
        for guard in self.guards:
            if guard.policy_path.read_text() != policy:
                before = guard.stderr.lower().count("reloaded")
                guard.write_policy(policy)
                wait_for(lambda g=guard, n=before: g.stderr.lower().count("reloaded") > n, "the new policy")
        with self.redis.client() as client:
            client.flushall()


@pytest.fixture(scope="module")
def fleet(module_lab):
    redis = module_lab.enter_context(contextlib.closing(RedisServer(module_lab.folder)))
    ingresses, egresses = (
        [module_lab.new_guard(ASKING + BUDGET, side) for _ in range(2)] for side in ("in", "out")
    )
    shared = {"state": redis.url, "health": {"listen": ANY_PORT}}
    admitted = [{"name": f"ingress-{n}", "key": guard.key} for n, guard in enumerate(ingresses)]
    for guard in egresses:
        guard.start(shared | {"egress": {"listen": ANY_PORT, "peers": admitted, "upstreams": LOOPBACK}})
    dialled = [{"url": f"npamp://{guard.address('egress')}", "key": guard.key} for guard in egresses]
    for guard in ingresses:
        guard.start(shared | {"ingress": {"listen": ANY_PORT, "peers": dialled}})
    return Fleet(redis, ingresses, egresses)


class Server:
    """Notes the `n` of each call that arrives, and answers while its gate is open."""

    def __init__(self, lab, fleet):
        self.arrived, self.kept_waiting = [], []
        self.gate = threading.Event()
        self.gate.set()
        self.url = f"{lab.raw(self._answer).origin}/mcp"
        lab.callback(self.gate.set)
        with fleet.ingresses[0].client() as client:
            client.post(self.url, **rpc_request("tools/list"))

    def _answer(self, exchange):
        request = exchange.request.json
        result = {"resultType": "complete", "tools": TOOLS}
        if request["method"] == "tools/call":
            self.arrived.append(request["params"]["arguments"]["n"])
            if not self.gate.is_set():
                self.kept_waiting.append(request)
                self.gate.wait(PATIENCE)
            result = {"resultType": "complete", "content": [], "isError": False}
        exchange.reply({"jsonrpc": "2.0", "id": request["id"], "result": result})


@contextlib.contextmanager
def balancer(fleet, server):
    """Gives `write(n)`, which takes the ingresses in turn: the refusal's or error's text, or None."""
    with fleet.ingresses[0].client() as one, fleet.ingresses[1].client() as other:

        def write(n):
            reply = rpc_reply((one, other)[n % 2].post(server.url, **tool_call("write", n=n)))
            return str(reply) if "error" in reply or reply["result"]["isError"] else None

        yield write


def test_a_budget_of_100_admits_exactly_100_of_1000(fleet, lab):
    fleet.enforce(ASKING + BUDGET)
    server = Server(lab, fleet)
    with balancer(fleet, server) as write, ThreadPoolExecutor(64) as pool:
        failures = list(pool.map(write, range(1000)))
    assert sorted(server.arrived) == [n for n, failure in enumerate(failures) if failure is None]
    assert len(server.arrived) == 100
    assert sum("limits.max_tool_calls" in failure for failure in failures if failure) == 900


def test_an_approval_on_one_replica_releases_a_call_held_on_another(fleet, lab):
    fleet.enforce(ASKING + BUDGET)
    server = Server(lab, fleet)
    other, holder = fleet.ingresses
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(result_of, holder, server, "delete", n=1)
        held = the_held_call(lab, other)
        assert server.arrived == []
        answer(lab, other, "approve", held)
        assert not waiting.result()["isError"] and server.arrived == [1]


def test_calls_are_refused_while_redis_is_down_and_served_once_it_is_back(fleet, lab):
    fleet.enforce(ASKING + BUDGET)
    server, guard = Server(lab, fleet), fleet.ingresses[0]

    def statuses(route):
        return {
            httpx.get(f"http://{g.address('health')}{route}", trust_env=False).status_code
            for g in fleet.guards
        }

    fleet.redis.close()
    try:
        assert "guard.state" in refusal_in(result_of(guard, server, "write", n=1))
        assert (statuses("/healthz"), statuses("/readyz")) == ({200}, {503})
    finally:
        fleet.redis.start()
    wait_for(lambda: statuses("/readyz") == {200}, "every replica to be ready")
    assert not result_of(guard, server, "write", n=2)["isError"] and server.arrived == [2]


def test_killing_an_egress_loses_only_its_calls_in_flight_each_with_an_error(fleet, lab):
    fleet.enforce(ASKING)
    server, victim = Server(lab, fleet), fleet.egresses[0]
    numbers, failures, done = itertools.count(), {}, threading.Event()

    def load(write):
        while not done.is_set():
            n = next(numbers)
            failures[n] = write(n)

    def in_flight_on_victim():
        ended = {record["span_id"] for record in victim.records(kind="outcome")}
        return [d for d in victim.decisions(url=server.url) if d["span_id"] not in ended]

    with balancer(fleet, server) as write, ThreadPoolExecutor(16) as pool:
        workers = [pool.submit(load, write) for _ in range(16)]
        try:
            wait_for(lambda: len(failures) > 100, "the load")
            server.gate.clear()  # so that exactly what is in flight can be known
            wait_for(lambda: len(server.kept_waiting) == 16, "every client to be in flight")
            doomed, before = len(in_flight_on_victim()), len(failures)
            victim.kill()
            wait_for(lambda: len(failures) >= before + doomed, "the errors")
            server.gate.set()
            wait_for(lambda: len(failures) > before + 200, "service to go on")
        finally:
            done.set()
            server.gate.set()
    assert [worker.exception() for worker in workers] == [None] * 16
    assert 0 < doomed == sum(failure is not None for failure in failures.values())
    assert Counter(server.arrived) == Counter(list(failures))  # each exactly once: no write was repeated
    victim.start()
