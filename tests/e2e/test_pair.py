"""Two guards: what each decides alone, what crosses between them, and whom the egress will reach."""

import base64
import datetime
import http.client
import ssl

import pytest

from tests.harness import ALLOW_ALL, DEFAULT, PATIENCE, rpc_reply, rpc_request, tool_call, wait_for


@pytest.fixture(scope="module")
def authority(module_lab):
    return module_lab.authority()


@pytest.fixture(scope="module")
def servers(module_lab, authority):
    """By scheme. Each answers in two events, so that every way in is shown to carry a stream."""

    def repeat(exchange):
        exchange.start()
        exchange.event(exchange.request.target)
        exchange.event(exchange.request.body.decode())

    return {"http": module_lab.raw(repeat), "https": module_lab.raw(repeat, tls=authority.context())}


@pytest.fixture(scope="module")
def pair(module_lab, authority, servers):
    """The ingress allows everything, and so leaves every decision to the egress."""
    return module_lab.pair(
        ALLOW_ALL,
        egress_policy=DEFAULT,
        tapped=True,
        ingress={"reverse": [{"listen": "127.0.0.1:0", "to": server.origin} for server in servers.values()]},
        egress={"upstreams": ["*://127.0.0.1:*/**"]},
        outbound={"ca": str(authority.path)},
    )


def result_of(pair, url, request):
    with pair.client() as client:
        return rpc_reply(client.post(url, **request))["result"]


def test_the_egress_alone_stops_a_destructive_call(pair, lab):
    server = lab.mcp()
    for tool, arguments in ("delete_note", {"name": "plan"}), ("tidy_up", {}):
        refusal = result_of(pair, server.url, tool_call(tool, **arguments))
        [passed] = pair.ingress.decisions(tool=tool, url=server.url, decision="allow")
        [stopped] = pair.egress.decisions(tool=tool, url=server.url)
        assert (stopped["decision"], stopped["effect"]) == ("deny", "destructive")
        assert stopped["trace_id"] == passed["trace_id"]
        assert refusal["isError"]
        assert stopped["rule"] in refusal["content"][0]["text"]
    assert server.calls() == []

    read = result_of(pair, server.url, tool_call("read_note", name="plan"))
    assert read["content"][0]["text"] == "Ship on Friday."


def test_a_capture_of_the_link_holds_none_of_the_call(pair, lab):
    server, words, token = lab.mcp(), "quince marmalade " * 200, "token-for-the-notes"
    request = tool_call("echo", text=words)
    request["headers"]["Authorization"] = f"Bearer {token}"
    sent, received = len(pair.link.sent), len(pair.link.received)

    assert result_of(pair, server.url, request)["content"][0]["text"] == words
    assert server.requests[-1].header("Authorization") == f"Bearer {token}"
    assert min(len(pair.link.sent) - sent, len(pair.link.received) - received) > len(words)
    for text in "marmalade", token, "tools/call", "jsonrpc", server.address, "Bearer":
        assert text.encode() not in pair.link.captured
    assert base64.b64encode(words[:18].encode()) not in pair.link.captured


def test_both_records_are_written_before_the_server_is_asked(pair, lab):
    def count_records(exchange):
        url = f"http://{exchange.request.header('Host')}/recorded"
        exchange.reply([len(guard.decisions(url=url)) for guard in (pair.ingress, pair.egress)])

    with pair.client() as client:
        assert client.get(f"{lab.raw(count_records).origin}/recorded").json() == [1, 1]


@pytest.mark.parametrize(
    ("mode", "client_scheme", "server_scheme", "version"),
    [
        ("proxy", "http", "http", "HTTP/1.1"),
        ("proxy", "https", "https", "HTTP/1.1"),
        ("proxy", "https", "https", "HTTP/2"),
        ("reverse", "http", "http", "HTTP/1.1"),
        ("reverse", "http", "https", "HTTP/1.1"),
        ("reverse", "https", "https", "HTTP/1.1"),
        ("reverse", "https", "https", "HTTP/2"),
        ("reverse", "https", "http", "HTTP/2"),
    ],
)
def test_every_way_in_is_carried_and_judged(pair, servers, mode, client_scheme, server_scheme, version):
    server = servers[server_scheme]
    origin, options = server.origin, {}
    if mode == "reverse":
        address = pair.ingress.address("reverse", list(servers).index(server_scheme))
        origin, options = f"{client_scheme}://{address}", {"proxy": None}
    server.requests.clear()

    with pair.client(http2=version == "HTTP/2", **options) as client:
        allowed = client.post(f"{origin}/a%2Fb?c=d", content="first")
        denied = client.request("PURGE", f"{origin}/everything")
        after = client.post(f"{origin}/next", content="second")

    assert (allowed.http_version, allowed.text) == (version, "data: /a%2Fb?c=d\n\ndata: first\n\n")
    assert denied.status_code == 403
    assert after.text == "data: /next\n\ndata: second\n\n"
    assert [seen.body for seen in server.requests] == [b"first", b"second"]


def test_plain_http_inside_connect_is_judged_too(pair, lab):
    server = lab.raw()
    connection = http.client.HTTPConnection(pair.ingress.address("ingress"), timeout=PATIENCE)
    lab.callback(connection.close)
    connection.set_tunnel(server.address)
    statuses = []
    for method in "GET", "PURGE", "PUT":
        connection.request(method, "/")
        response = connection.getresponse()
        response.read()
        statuses.append(response.status)
    assert statuses == [200, 403, 200]
    assert [seen.method for seen in server.requests] == ["GET", "PUT"]


def test_the_ingress_never_dials_the_server(pair, lab, authority):
    server = lab.raw(tls=authority.context())
    with pair.client() as client:
        assert client.request("PURGE", server.origin).status_code == 403
    assert server.connections == 0


@pytest.mark.parametrize("flaw", ["unknown issuer", "another name", "expired"])
def test_the_egress_verifies_the_certificate(pair, lab, authority, flaw):
    contexts = {
        "unknown issuer": lambda: lab.authority().context(),
        "another name": lambda: authority.context("other.example"),
        "expired": lambda: authority.context(not_after=datetime.datetime(2020, 1, 1)),
    }
    server = lab.raw(tls=contexts[flaw]())
    with pair.client() as client:
        response = client.get(server.origin, headers={"Authorization": "Bearer for-the-real-server"})
    assert response.status_code == 502
    assert "certificate" in response.text.lower()
    assert server.requests == []


def test_a_client_must_trust_the_guards_authority(pair, servers, authority):
    trust = ssl.create_default_context(cafile=authority.path)
    with pair.client(verify=trust) as client, pytest.raises(Exception, match="CERTIFICATE_VERIFY_FAILED"):
        client.get(servers["https"].origin)


def test_upstreams_and_routes_bound_what_is_reached(lab):
    listed, unlisted, unrouted = lab.raw(), lab.raw(), lab.raw()
    near, far = lab.new_guard(ALLOW_ALL), lab.new_guard(ALLOW_ALL)
    upstreams = [f"{listed.origin}/open/**", f"{unrouted.origin}/**"]
    peers = [{"name": "near", "key": near.key}]
    far.start({"egress": {"listen": "127.0.0.1:0", "peers": peers, "upstreams": upstreams}})
    routes = [f"{listed.origin}/**", f"{unlisted.origin}/**"]
    peer = {"url": f"npamp://{far.address('egress')}", "key": far.key, "routes": routes}
    near.start({"ingress": {"listen": "127.0.0.1:0", "peers": [peer]}})

    with near.client() as client:
        assert client.get(f"{listed.origin}/open/door").text == "ok"
        for url, setting in [
            (f"{listed.origin}/closed", "upstreams"),
            (f"{listed.origin}/opening", "upstreams"),
            (f"{unlisted.origin}/open/door", "upstreams"),
            (f"{unrouted.origin}/", "routes"),
        ]:
            refusal = client.get(url)
            assert (refusal.status_code, setting in refusal.text) == (403, True), url
    assert [seen.target for seen in listed.requests] == ["/open/door"]
    assert unlisted.connections == unrouted.connections == 0


@pytest.mark.parametrize("stranger", ["ingress", "egress"])
def test_a_key_that_is_not_pinned_gets_nothing(pair, lab, stranger):
    server, near = lab.raw(), lab.new_guard(ALLOW_ALL)
    peer = {"url": f"npamp://{pair.egress.address('egress')}", "key": pair.egress.key}
    config = {"ingress": {"listen": "127.0.0.1:0", "peers": [peer]}, "limits": {"connect_seconds": 3}}
    if stranger == "egress":
        peer["key"] = near.key
        config["identity"] = str(pair.ingress.folder / "identity.pem")
    with near.start(config).client() as client:
        assert client.get(server.origin).status_code == 502
    assert server.connections == 0


def test_one_association_carries_every_call_and_is_dialled_again_when_lost(pair, lab):
    server = lab.raw()

    def served():
        with pair.client() as client:
            return client.get(server.origin).status_code == 200

    assert served()
    associations = pair.link.connections
    assert all(served() for _ in range(5))
    assert pair.link.connections == associations
    pair.link.cut()
    wait_for(served, "a new association")
    assert pair.link.connections == associations + 1


def test_the_catalogue_outlives_a_restart(lab):
    server, pair = lab.mcp(), lab.pair(DEFAULT)
    result_of(pair, server.url, rpc_request("tools/list"))
    pair.ingress.stop()
    pair.egress.restart()
    pair.ingress.start()

    assert not result_of(pair, server.url, tool_call("read_note", name="plan"))["isError"]
    assert result_of(pair, server.url, tool_call("delete_note", name="plan"))["isError"]
    assert server.ran == ["read_note"]
    assert len(server.calls("tools/list")) == 1, "a guard had to list the tools again"
