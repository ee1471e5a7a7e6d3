"""The ways in which mitmproxy lets traffic by. `serve` has none of the options; mitmdump gets them all."""

import gzip
import json
import subprocess

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect as open_websocket

from tests.faults import sabotage
from tests.harness import PATIENCE, tool_call, wait_for

LAX_OPTIONS = {
    "defaults": (),
    "ignore_hosts": ("--ignore-hosts=.*", "--set=stream_large_bodies=1", "--set=websocket=false"),
    "allow_hosts": ("--allow-hosts=^nowhere$", "--tcp-hosts=.*", "--set=connection_strategy=eager"),
}


@pytest.fixture(scope="module", params=LAX_OPTIONS)
def guard(request, module_launcher):
    shared = module_launcher.__dict__.setdefault("started", {})
    options = LAX_OPTIONS[request.param] if module_launcher.is_stock else ()
    if options not in shared:
        shared[options] = module_launcher.guard(*options, limits={"body_bytes": "1MiB"})
    return shared[options]


def read_to_end(sock):
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))


def test_a_denied_call_stays_here_and_an_allowed_one_goes(guard, witness):
    assert "Refused by npamp-guard" in witness.call(guard, "delete", padding="x" * 200_000)
    assert witness.arrived == []
    assert witness.call(guard) is None


def test_connect_dials_nobody_and_what_it_carries_is_judged(guard, witness, connect):
    tunnel = connect(guard, tunnel_to=witness.address)
    other = connect(guard, tunnel_to=witness.address)
    other.sendall(b"\x00\x01 some other protocol\r\n\r\n")
    read_to_end(other)
    assert witness.raw.connections == 0
    tunnel.sendall(witness.by_hand(target="/mcp"))
    assert b"Refused by npamp-guard" in read_to_end(tunnel) and witness.arrived == []


def test_tls_is_never_passed_through(guard, lab):
    server = lab.raw(tls=lab.authority().context())
    with guard.client() as client:
        assert client.request("PURGE", server.origin).status_code == 403
    assert server.connections == 0


def test_a_websocket_is_refused(guard, witness):
    with pytest.raises(InvalidStatus, match="403"):
        open_websocket(f"ws://{witness.address}/", proxy=guard.proxy_url, open_timeout=PATIENCE)
    assert witness.raw.connections == 0


@pytest.mark.parametrize(
    ("body", "told"),
    [
        (gzip.compress(json.dumps(tool_call("delete")["json"]).encode()), "effects.destructive"),
        (gzip.compress(b" " * (64 << 20), 1), "limits.body_bytes"),
        (b"not gzip at all", "not valid gzip"),
        (gzip.compress(b"[" * 200_000 + b"]" * 200_000), "nested more than"),
    ],
    ids=["a denied call", "a bomb", "invalid", "deep JSON"],
)
def test_a_compressed_request(guard, witness, body, told):
    with guard.client() as client:
        assert told in client.post(witness.url, content=body, headers={"Content-Encoding": "gzip"}).text
    assert witness.arrived == []


def test_mitmproxys_own_page_does_not_answer_first(guard, witness, connect):
    with guard.client() as client:
        assert client.request("PURGE", "http://mitm.it/").status_code == 403


def test_a_host_that_contradicts_the_url_is_refused(guard, witness, lab, connect):
    other, sock = lab.raw(), connect(guard)
    sock.sendall(witness.by_hand("write", Host=other.address))
    assert b"contradicts the URL" in read_to_end(sock)
    assert (witness.raw.connections, other.connections) == (0, 0)


def test_it_binds_loopback_unless_told_otherwise(launcher):
    guard = launcher.new("ingress")
    if launcher.is_stock:
        guard.command += ["--listen-port=0"]
    guard.start({"ingress": {"listen": 0}})
    assert guard.address("ingress").startswith("127.0.0.1:")


class TestAnException:
    @pytest.fixture(scope="class")
    @classmethod
    def broken(cls, module_launcher, tmp_path_factory):
        switch = tmp_path_factory.mktemp("sabotage") / "stage"
        switch.write_text("")
        return module_launcher.guard(sabotage=switch), switch

    @pytest.mark.parametrize("stage", sabotage.BEFORE_FORWARDING | sabotage.AFTER_FORWARDING)
    def test_at_any_stage_is_an_error_and_service_goes_on(self, broken, witness, stage):
        guard, switch = broken
        assert witness.call(guard, n=1) is None
        switch.write_text(stage)
        try:
            told = witness.call(guard, "delete"), witness.call(guard, n=2)
        finally:
            switch.write_text("")
        assert witness.call(guard, n=3) is None
        assert all(told) and f"sabotaged at {stage}" in guard.stderr
        numbers = [seen.json["params"]["arguments"].get("n") for seen in witness.arrived]
        assert numbers == ([1, 2, 3] if stage in sabotage.AFTER_FORWARDING else [1, 3])

    @pytest.mark.parametrize("stage", [*sabotage.HOOKS, "another addon"])
    def test_in_a_hook_lets_no_denied_call_by(self, broken, witness, stage):
        guard, switch = broken
        switch.write_text(stage)
        try:
            assert "Refused by npamp-guard" in witness.call(guard, "delete")
        finally:
            switch.write_text("")
        assert witness.arrived == []

    def test_in_mid_stream_never_looks_like_the_end(self, broken, witness):
        guard, switch = broken

        def progress_then_result(exchange):
            exchange.start()
            exchange.event({"jsonrpc": "2.0", "method": "notifications/message", "params": {}})
            wait_for(switch.read_text)
            exchange.event({"jsonrpc": "2.0", "id": 1, "result": {"content": []}})

        witness.on_call = progress_then_result
        with guard.client() as client, client.stream("POST", witness.url, **tool_call("write")) as response:
            lines = filter(None, response.iter_lines())
            assert "notifications/message" in next(lines)
            switch.write_text("review")
            rest = "".join(lines)
        switch.write_text("")
        assert '"isError":true' in rest and "The call may have run" in rest


class TestStockOnly:
    """`serve` has no scripts and no other addons."""

    def start(self, lab, witness, other_script=None):
        guard = lab.new_guard().in_stock("mitmdump", "ingress")
        if other_script:
            (path := guard.folder / "other.py").write_text(other_script)
            guard.command[1:1] = ["-s", path]
        return guard.start({"ingress": {"listen": 0}})

    @pytest.mark.parametrize(
        "options",
        [
            ["-p", "0"],
            ["-p", "0", "--listen-host", "127.0.0.1"],
            ["--mode", "regular@0"],
            ["--mode", "regular@127.0.0.1:0", "--mode", "regular@0"],
        ],
        ids=" ".join,
    )
    def test_mitmproxys_own_listener_options_hold_and_the_default_is_loopback(self, lab, witness, options):
        guard = lab.new_guard().in_stock("mitmdump", "ingress")
        guard.command += options
        guard.start({"ingress": {"listen": "127.0.0.2:0"}})
        assert {address.rpartition(":")[0] for address in guard.addresses["ingress"]} == {"127.0.0.1"}
        assert "Refused by npamp-guard" in witness.call(guard, "delete") and witness.call(guard) is None

    def test_mitmdump_ends_if_its_options_keep_the_guard_from_loading(self, lab):
        guard = lab.new_guard().in_stock("mitmdump", "ingress")
        clash = ["--mode", "regular@127.0.0.1:0", "--mode", "reverse:http://127.0.0.1:9@0"]
        ended = subprocess.run([*guard.command, *clash], capture_output=True, text=True, timeout=PATIENCE)
        assert ended.returncode == 1 and "Traceback" not in ended.stderr
        assert "npamp-guard cannot be loaded: Cannot spawn multiple servers" in ended.stderr

    @pytest.mark.parametrize("damage", ["raise SystemError", "addons = []", None])
    def test_the_guard_outlives_its_script(self, lab, witness, damage):
        guard = self.start(lab, witness)
        before = guard.stderr
        guard.script.write_text(damage) if damage else guard.script.unlink()
        wait_for(lambda: "script" in guard.stderr[len(before) :], "mitmdump to notice")
        assert "Refused by npamp-guard" in witness.call(guard, "delete")
        assert witness.arrived == [] and witness.call(guard) is None

    def test_nothing_passes_while_a_slow_addon_starts(self, lab, witness):
        slow = "import asyncio\nasync def running():\n    await asyncio.sleep(2)\n"
        guard = self.start(lab, witness, slow)
        guard.stop()
        guard.launch()
        wait_for(lambda: "Refused by npamp-guard" in witness.call(guard, "delete"), "the first answer")
        assert witness.arrived == []

    def test_a_flow_that_is_killed_in_mid_stream_is_cut(self, lab, witness):
        killer = (
            "import asyncio\n"
            "def responseheaders(flow):\n"
            "    asyncio.get_running_loop().call_later(0.2, flow.kill)\n"
        )

        def endless(exchange):
            exchange.start(headers={"Content-Type": "text/plain"})
            while not exchange.caller_left(0.02):
                exchange.send("more")

        with self.start(lab, witness, killer).client() as client, pytest.raises(httpx.RemoteProtocolError):
            client.get(lab.raw(endless).origin)

    def test_a_missing_policy_refuses_everything_until_there_is_one(self, lab, witness):
        guard = self.start(lab, witness)
        guard.stop()
        policy = guard.policy_path.read_text()
        guard.policy_path.unlink()
        guard.launch()
        wait_for(lambda: "guard.not_ready" in witness.call(guard), "the first answer")
        assert witness.raw.connections == 0
        guard.write_policy(policy)
        wait_for(lambda: witness.call(guard) is None, "service")
