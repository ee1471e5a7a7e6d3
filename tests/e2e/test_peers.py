"""Peer keys change while the guards run, and routes choose among peers."""

import httpx
import pytest

from tests.harness import ALLOW_ALL, wait_for
from tests.harness.guards import ANY_PORT, LOOPBACK


def entry_for(egress, routes=("**",)):
    return {"url": f"npamp://{egress.address('egress')}", "key": egress.key, "routes": list(routes)}


def egress_admitting(lab, *ingresses):
    peers = [{"name": "laptop", "key": ingress.key} for ingress in ingresses]
    return lab.serve({"egress": {"listen": ANY_PORT, "peers": peers, "upstreams": LOOPBACK}}, ALLOW_ALL)


def test_a_key_is_added_rotated_and_revoked_without_a_restart(lab):
    def endless(exchange):
        exchange.start(headers={"Content-Type": "text/plain"})
        exchange.send("begun")
        exchange.caller_left()

    old, new, server = lab.new_guard(), lab.new_guard(), lab.raw()
    egress = egress_admitting(lab, old)
    for ingress in old, new:
        ingress.start({"ingress": {"listen": ANY_PORT, "peers": [entry_for(egress)]}})

    def is_served(ingress):
        with ingress.client() as client:
            return client.get(server.origin).is_success

    def admit(*ingresses):
        egress.configure({"egress": {"peers": [{"name": "laptop", "key": each.key} for each in ingresses]}})

    assert (is_served(old), is_served(new)) == (True, False)
    with old.client() as client, client.stream("GET", lab.raw(endless).origin) as response:
        chunks = response.iter_text()
        admit(old, new)
        wait_for(lambda: is_served(new), "the new key")
        assert next(chunks) == "begun" and "ending the association" not in egress.stderr
        admit(new)
        with pytest.raises(httpx.RemoteProtocolError):
            next(chunks)
    before = len(server.requests)
    assert (is_served(old), len(server.requests), is_served(new)) == (False, before, True)


def test_a_broken_edit_leaves_the_peers_as_they_were(lab):
    pair, server = lab.pair(), lab.raw()
    pair.egress.configure({"egress": {"peers": [{"name": "laptop", "key": "not a key"}]}})
    wait_for(lambda: "peers stay as they were" in pair.egress.stderr)
    with pair.client() as client:
        assert client.get(server.origin).text == "ok"


def test_the_narrowest_route_wins_and_a_wider_one_is_no_fallback(lab):
    ingress, server = lab.new_guard(), lab.raw()
    wide, narrow = egress_admitting(lab, ingress), egress_admitting(lab, ingress)
    peers = [entry_for(wide), entry_for(narrow, [f"{server.origin}/**"])]
    ingress.start({"ingress": {"listen": ANY_PORT, "peers": peers}})
    with ingress.client() as client:
        assert all(client.get(server.origin).is_success for _ in range(4))
        narrow.kill()
        assert client.get(server.origin).status_code == 502
    assert (len(server.requests), wide.decisions()) == (4, [])


def test_calls_spread_over_peers_but_an_mcp_session_stays_with_one(lab):
    ingress, site, notes = lab.new_guard(), lab.raw(), lab.mcp("2025-11-25")
    egresses = [egress_admitting(lab, ingress) for _ in range(2)]
    ingress.start({"ingress": {"listen": ANY_PORT, "peers": list(map(entry_for, egresses))}})
    wait_for(lambda: ingress.stderr.count("connected to peer") == 2)
    with ingress.client() as client:
        assert all(client.get(site.origin).is_success for _ in range(4))
    assert lab.maf(ingress).call_tools(notes.url, *[("echo", {"text": "hi"})] * 4) == ["hi"] * 4
    assert [len(egress.decisions(protocol="http")) for egress in egresses] == [2, 2]
    assert sorted(len(egress.decisions(tool="echo")) for egress in egresses) == [0, 4]
