"""The CA that apps are to trust, and the roots that servers are verified by."""

import shutil
import stat

import pytest
from mitmproxy.certs import CertStore

from tests.harness import ALLOW_ALL
from tests.harness.guards import ANY_PORT


@pytest.mark.parametrize("made_by", ["the guard", "mitmproxy"])
def test_an_app_trusts_the_folder_s_ca_and_a_restart_keeps_it(lab, made_by):
    authority, guard = lab.authority(), lab.new_guard(ALLOW_ALL)
    server, key = lab.raw(tls=authority.context()), guard.ca.with_name("mitmproxy-ca.pem")
    if made_by == "mitmproxy":  # with an RSA key, as version 0.1.0 had it do
        CertStore.create_store(key.parent, "mitmproxy", 2048)
    guard.start({"ingress": {"listen": ANY_PORT}, "outbound": {"ca": str(authority.path)}})
    before = key.read_bytes()
    with guard.restart().client() as client:
        assert client.get(server.origin).status_code == 200
    assert key.read_bytes() == before and stat.S_IMODE(key.stat().st_mode) == 0o600
    assert (b"BEGIN RSA" in before) == (made_by == "mitmproxy")


def test_with_a_damaged_root_no_tls_server_is_reached_and_the_app_is_told_why(lab):
    authority, roots = lab.authority(), lab.folder / "roots.pem"
    roots.write_text("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n")
    guard = lab.guard(ALLOW_ALL, env={"CURL_CA_BUNDLE": str(roots)}, outbound={"ca": str(authority.path)})
    server = lab.raw(tls=authority.context())
    with guard.client() as client:
        answer = client.get(server.origin)
    assert (answer.status_code, server.requests) == (502, [])
    assert "root certificates" in answer.text


def test_the_roots_need_no_temporary_folder(lab):
    authority, temporary = lab.authority(), lab.folder / "tmp"
    temporary.mkdir()
    guard = lab.guard(ALLOW_ALL, env={"TMPDIR": str(temporary)}, outbound={"ca": str(authority.path)})
    shutil.rmtree(temporary)
    with guard.client() as client:
        assert client.get(lab.raw(tls=authority.context()).origin).status_code == 200
