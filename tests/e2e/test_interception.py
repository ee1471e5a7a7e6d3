"""The other ways in and out: redirection, proxy credentials, a corporate proxy, mitmweb, and workers."""

import base64
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.harness import ALLOW_ALL, PATIENCE, clean_environment, effects, tool_call, wait_for
from tests.harness.guards import ANY_PORT, LOOPBACK, ROOT

IN_A_NAMESPACE = ["unshare", "--net", "--map-root-user"]


def test_transparent_mode_guards_an_app_that_ignores_proxies(lab):
    tools = all(map(shutil.which, ("unshare", "ip", "nft")))
    if not tools or subprocess.run([*IN_A_NAMESPACE, "nft", "add", "table", "t"]).returncode:
        pytest.skip("this needs nftables, iproute2 and the right to make a network namespace")
    command = [*IN_A_NAMESPACE, sys.executable, Path(__file__).parent / "apps" / "redirected.py", lab.folder]
    output = subprocess.check_output(
        command, env=clean_environment(PYTHONPATH=str(ROOT)), timeout=2 * PATIENCE
    )
    assert json.loads(output) == [[200, 403, 200, 403], ["GET", "GET"], [1, 1], 2]


def test_proxy_credentials_are_required_and_name_the_agent(lab):
    clients = [{"name": name, "password": {"env": "PASSWORD"}} for name in ("billing", "intern")]
    policy = effects(rules=[{"match": {"agent": "intern"}, "decision": "deny"}])
    authority = lab.authority()
    pair = lab.pair(
        policy,
        ingress={"clients": clients},
        env={"PASSWORD": "open-sesame"},
        outbound={"ca": str(authority.path)},
    )
    plain, secure = lab.raw(), lab.raw(tls=authority.context())

    def status(user, server):
        try:
            with pair.client(proxy=pair.proxy_url.replace("//", f"//{user}")) as client:
                return client.get(server.origin).status_code
        except httpx.ProxyError as refused:
            return int(str(refused)[:3])

    for server in plain, secure:
        users = ("", "billing:wrong@", "intern:open-sesame@", "billing:open-sesame@")
        assert [status(user, server) for user in users] == [407, 407, 403, 200]
        [seen] = server.requests
        assert seen.header("Proxy-Authorization") is None
    assert {record["agent"] for record in pair.egress.decisions()} == {"billing"}
    assert "open-sesame" not in pair.ingress.audit_path.read_text() + pair.ingress.stderr


def test_an_egress_goes_out_through_a_corporate_proxy_with_a_private_ca(lab):
    authority = lab.authority()
    secure = lab.raw(tls=authority.context("intranet.test"))
    way_in = lab.relay(secure.address)

    def corporate(exchange):
        if exchange.request.method != "CONNECT":
            return exchange.reply("from the proxy")
        exchange.socket.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        way_in.carry(exchange.socket)
        return exchange.cut()

    proxy = lab.raw(corporate)
    outbound = {"proxy": proxy.origin, "proxy_credentials": {"env": "LOGIN"}, "ca": str(authority.path)}
    pair = lab.pair(egress={"upstreams": ["*://intranet.test/**"]}, outbound=outbound, env={"LOGIN": "me:pw"})
    with pair.client() as client:
        assert [client.get(f"{scheme}://intranet.test/a").text for scheme in ("http", "https")] == [
            "from the proxy",
            "ok",
        ]
    assert [seen.target for seen in proxy.requests] == ["http://intranet.test/a", "intranet.test:443"]
    assert {seen.header("Proxy-Authorization") for seen in proxy.requests} == {
        f"Basic {base64.b64encode(b'me:pw').decode()}"
    }
    assert secure.requests[0].header("Proxy-Authorization") is None


def test_mitmweb_shows_each_flows_effect_and_verdict_on_both_sides(lab):
    near, far = (
        lab.new_guard(policy, side).in_stock("mitmweb", side)
        for policy, side in ((ALLOW_ALL, "ingress"), (effects(), "egress"))
    )
    pages = {}
    for guard in near, far:
        with socket.create_server(("127.0.0.1", 0)) as free:
            pages[guard] = free.getsockname()[1]
        guard.command += ["--no-web-open-browser", f"--web-port={pages[guard]}", "--set=web_password=pw"]
    far.start(
        {"egress": {"listen": ANY_PORT, "peers": [{"name": "a", "key": near.key}], "upstreams": LOOPBACK}}
    )
    near.start(
        {
            "ingress": {
                "listen": ANY_PORT,
                "peers": [{"url": f"npamp://{far.address('egress')}", "key": far.key}],
            }
        }
    )
    server = lab.mcp()
    with near.client() as client:
        for tool in "read_note", "delete_note":
            client.post(server.url, **tool_call(tool, name="plan"))
    assert server.ran == ["read_note"]

    for port in pages.values():
        flows = httpx.get(
            f"http://127.0.0.1:{port}/flows", headers={"Authorization": "Bearer pw"}, trust_env=False
        )
        comments = [flow["comment"] for flow in flows.json() if "tools/call" in flow["comment"]]
        assert re.match("allow read_only: mcp tools/call read_note", comments[-2]), comments
        assert comments[-1] == "deny destructive: mcp tools/call delete_note (rule effects.destructive)"


def test_workers_share_a_port_and_a_budget_and_are_replaced(lab):
    server = lab.mcp()
    guard = lab.guard(ALLOW_ALL + "## Limits\n\nmaxToolCalls: 30\n", arguments=["--workers", "2"])
    lab.callback(guard.stop)

    def attempt():
        with guard.client() as client:  # a new connection, which the kernel gives to either worker
            client.post(server.url, **tool_call("echo", text="hi"))

    for _ in range(40):
        attempt()
    logs = sorted(guard.folder.glob("audit.worker-?.jsonl"))
    assert len(server.ran) == 30 and [b'"decision"' in log.read_bytes() for log in logs] == [True, True]

    workers = Path(f"/proc/{guard.process.pid}/task/{guard.process.pid}/children").read_text().split()
    os.kill(int(workers[-1]), signal.SIGKILL)
    wait_for(lambda: "is started again" in guard.stderr, "a new worker")
    with guard.client() as client:
        assert client.get(lab.raw().origin).is_success
    assert guard.stop() == 0
    assert lab.cli("audit", "verify", guard.audit_path).stdout.count("intact") == 2
