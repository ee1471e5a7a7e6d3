"""npm's @modelcontextprotocol/conformance finds the same through a pair as it does directly."""

import json
import re
import subprocess

import pytest

from tests.harness import ALLOW_ALL, clean_environment
from tests.harness.maf import ROOT
from tests.harness.suite_server import suite_server

PROGRAMS = ROOT / "build" / "conformance" / "node_modules" / ".bin"

pytestmark = [
    pytest.mark.skipif(
        not PROGRAMS.exists(), reason="the suite is not installed; `make conformance-suite` does that"
    ),
    pytest.mark.filterwarnings(
        "ignore::mcp.MCPDeprecationWarning"
    ),  # the suite asks for logging and sampling
]


@pytest.fixture(scope="module")
def host(module_lab):
    return module_lab.host(suite_server().streamable_http_app())


@pytest.fixture(scope="module")
def pair(module_lab, host):
    return module_lab.pair(ALLOW_ALL, ingress={"reverse": [{"listen": "127.0.0.1:0", "to": host.origin}]})


def run_suite(origin, revision, folder):
    """For each scenario, the name and status of each of its checks."""
    arguments = ["server", "--url", f"{origin}/mcp", "--requirements", revision, "--output-dir", folder]
    command = [PROGRAMS / "node", PROGRAMS / "conformance", *arguments]
    subprocess.run(command, env=clean_environment(), capture_output=True, check=False)
    return {
        re.sub(r"-\d{4}-\d\d-\d\dT.*", "", file.parent.name): [
            (check["id"], check["status"])
            for check in json.loads(file.read_text())
            if check["status"] != "INFO"
        ]
        for file in folder.glob("*/checks.json")
    }


@pytest.mark.parametrize("revision", ["2025-11-25", "2026-07-28"])
def test_the_result_is_the_same(pair, host, tmp_path, revision):
    direct = run_suite(host.origin, revision, tmp_path / "direct")
    statuses = [status for checks in direct.values() for _, status in checks]
    print(revision, {status: statuses.count(status) for status in set(statuses)})
    assert len(direct) >= 30
    assert statuses.count("SUCCESS") >= 0.75 * len(statuses), "the server passes too little to prove much"

    assert run_suite(pair.ingress.reverse_url(), revision, tmp_path / "guarded") == direct
    assert len(pair.egress.decisions(method="tools/call")) >= 10
