"""A guard that cannot start says why, and one that starts beside others still works."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.mark.parametrize(
    ("section", "said"),
    [
        ("ingress: {listen: BUSY}", "in use"),
        ("egress: {listen: BUSY}", "in use"),
        ("ingress: {listen: 0}\nhealth: {listen: BUSY}", "in use"),
        ('ingress: {listen: "a..b:0"}', "guard.yaml:2"),
        ('ingress: {reverse: [{listen: 0, to: "http://a b"}]}', "guard.yaml:2"),
    ],
)
def test_a_failure_never_looks_ready(lab, section, said):
    lab.cli("init")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        text = "policy: WARD.md\n" + section.replace("BUSY", str(busy.getsockname()[1]))
        (lab.folder / "guard.yaml").write_text(text)
        ended = lab.cli("serve", "-c", "guard.yaml")
    assert ended.returncode == 2 and said in ended.stderr
    assert "ready" not in ended.stderr and "Traceback" not in ended.stderr


def test_first_runs_that_start_together_share_one_ca(lab):
    authority = lab.authority()
    server = lab.raw(tls=authority.context())
    lab.cli("init")
    app = "--", sys.executable, "-c", f"import httpx; print(httpx.get({server.origin!r}).status_code)"
    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(lab.cli, "run", *app, env={"SSL_CERT_FILE": str(authority.path)}) for _ in range(3)
        ]
    assert [run.result().stdout for run in runs] == ["200\n"] * 3


def test_a_folder_is_no_audit_log(lab):
    ended = lab.cli("audit", "verify", ".")
    assert ended.returncode == 2 and "is a folder" in ended.stderr
