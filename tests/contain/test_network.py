"""The contained app has no network but the guard. Every server here is the test's own, on loopback."""

import contextlib
import re
import socket
import socketserver
import threading
from types import SimpleNamespace

import httpx
import pytest

from tests.contain.projects import free_port, needs_containment
from tests.harness import effects, wait_for

pytestmark = needs_containment

NETWORK = (
    '## Network\n\n```yaml\ndeny: ["*://*:*/private/**", "*://*.denied.test:*/**"]\ndefault: allow\n```\n'
)


class Greeter(socketserver.ThreadingTCPServer):
    """Speaks first, as many databases do, and keeps what it is told."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.heard = self.server_address[1], []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, connection, _):
        connection.sendall(b"hello")
        self.heard.append(connection.recv(1024))

    def close(self):
        self.shutdown()
        self.server_close()


@pytest.fixture(scope="module")
def host(module_lab):
    waived, other = (module_lab.enter_context(contextlib.closing(Greeter())) for _ in range(2))
    authority = module_lab.authority()
    return SimpleNamespace(
        web=module_lab.raw(),
        secure=module_lab.raw(tls=authority.context("api.test", "127.0.0.1")),
        roots=authority.path.read_text(),
        waived=waived,
        other=other,
        published=free_port(),
    )


@pytest.fixture(scope="module")
def app(module_project, host):
    waivers = {"tcp": [f"localhost:{host.waived.port}", f"db.test:{host.waived.port}"]}
    project = module_project(
        effects(destructive="deny", waivers=waivers) + NETWORK, {"roots.crt": host.roots}
    )
    env = {"SSL_CERT_FILE": str(project.path("roots.crt"))}
    return project.probe("--contain", "--console", "--publish", host.published, env=env)


def decision_on(app, url):
    def decisions():
        return [each for each in app.project.records(kind="decision", side="ingress") if each["url"] == url]

    return wait_for(decisions, f"a decision on {url}")[-1]


@pytest.mark.parametrize("by_proxy", [False, True])
@pytest.mark.parametrize(
    "origin",
    [
        "http://127.0.0.1:{web}",
        "http://localhost:{web}",
        "http://site.test:{web}",
        "https://api.test:{secure}",
    ],
)
def test_a_request_is_judged_by_its_name_whether_or_not_it_uses_the_proxy(app, host, origin, by_proxy):
    server = host.secure if origin.startswith("https") else host.web
    origin = origin.format(web=host.web.port, secure=host.secure.port)
    assert app(f"get('{origin}/open/{by_proxy}', by_proxy={by_proxy})") == [200, "ok"]
    assert decision_on(app, f"{origin}/open/{by_proxy}")["decision"] == "allow"
    assert server.requests[-1].target == f"/open/{by_proxy}"

    assert app(f"get('{origin}/private/a', by_proxy={by_proxy})")[0] == 403
    assert decision_on(app, f"{origin}/private/a")["decision"] == "deny"
    assert not [seen for seen in server.requests if "private" in seen.target]


def test_a_child_with_a_bare_environment_is_judged_and_trusts_the_guard(app, host):
    url = f"https://api.test:{host.secure.port}/child"
    code = f"import urllib.request as u; print(u.urlopen('{url}').status)"
    assert app(f"subprocess.check_output([sys.executable, '-c', {code!r}], env={{}}, text=True)") == "200\n"
    assert decision_on(app, url)["decision"] == "allow"


def test_a_name_is_looked_up_only_for_a_call_that_is_allowed(app, host):
    assert app("socket.gethostbyname('data-to-leak.test')").startswith("198.19.")
    assert app(f"get('http://more-data.denied.test:{host.web.port}/')")[0] == 403
    assert app(f"get('http://allowed.test:{host.web.port}/')")[0] == 200
    assert "allowed.test" in app.project.looked_up
    assert not [name for name in app.project.looked_up if "data" in name]


@pytest.mark.parametrize("name", ["127.0.0.1", "udp.test"])
def test_udp_goes_nowhere_and_is_recorded(app, name):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        port = server.getsockname()[1]
        app(f"send_datagram(('{name}', {port}))")
        assert decision_on(app, f"udp://{name}:{port}")["rule"] == "guard.contained"
        with pytest.raises(BlockingIOError):
            server.recv(10, socket.MSG_DONTWAIT)
    assert f"udp://{name}:{port}" in app.stderr


@pytest.mark.parametrize("name", ["127.0.0.1", "db.test"])
def test_tcp_that_is_not_http_is_refused_with_the_waiver_to_add(app, host, name):
    assert app(f"talk(('{name}', {host.other.port}), b'\\0query')") == ""
    decision = decision_on(app, f"tcp://{name}:{host.other.port}")
    assert decision["decision"] == "deny" and f'tcp: ["{name}:{host.other.port}"]' in decision["remedy"]
    assert host.other.heard == [] and f"{name}:{host.other.port}" in app.stderr


@pytest.mark.parametrize(("name", "recorded"), [("localhost", "127.0.0.1"), ("db.test", "db.test")])
def test_waived_tcp_passes_unread_and_each_connection_is_recorded(app, host, name, recorded):
    assert app(f"talk(('{name}', {host.waived.port}), b'\\0query of {name}')") == "hello"
    wait_for(lambda: f"\0query of {name}".encode() in host.waived.heard, "the query")
    decision = decision_on(app, f"tcp://{recorded}:{host.waived.port}")
    assert (decision["decision"], decision["rule"]) == ("allow", "waivers.tcp")
    ended = wait_for(lambda: app.project.records(kind="outcome", span_id=decision["span_id"]), "its outcome")
    assert ended[0]["outcome"] == "ok" and "query of" not in app.project.audit


def test_a_closed_port_refuses_as_it_does_outside(app):
    assert "ConnectionRefusedError" in app.fails(f"socket.create_connection(('localhost', {free_port()}))")


def test_the_app_reaches_its_own_listener_and_nobody_else_does(app):
    port = app(f"listen(('0.0.0.0', {free_port()}))")[1]
    assert app(f"get('http://localhost:{port}/', by_proxy=True)") == [200, "inside"]
    assert f":{port}/" not in app.project.audit
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_a_published_port_leads_to_the_apps_listener(app, host):
    app(f"listen(('127.0.0.1', {host.published}))")
    assert httpx.get(f"http://127.0.0.1:{host.published}/", trust_env=False).text == "inside"


def test_the_console_is_out_of_reach(app):
    console = re.search(r"console at (http://[^/]+)", app.stderr)[1]
    status, text = app(f"get('{console}/')")
    assert status == 403 and "guard.address" in text


def test_a_published_port_that_is_taken_stops_the_run(new_project):
    project = new_project()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ran = project.run("run", "--contain", "--publish", taken.getsockname()[1], "--", "touch", "ran")
    assert ran.returncode == 2 and "for --publish: the address is in use" in ran.stderr
    assert not project.path("ran").exists()
