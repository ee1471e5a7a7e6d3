"""A program that was written against the release keeps working."""

import json
import shutil
import sys
from pathlib import Path

import httpx

from tests.e2e.operating import refusal_in, result_of
from tests.harness import PATIENCE, clean_environment, processes
from tests.harness.guards import ANY_PORT
from tests.release.released import missing_from

INTERFACE = Path(__file__).with_name("interface.py")


def test_no_command_flag_key_or_default_has_gone(released, tmp_path):
    old = json.loads(released.python(INTERFACE))
    assert old["commands"]["audit"]["show"]["--json"] and "routes" in old["keys"]["ingress"]["peers"]
    now = processes.run(
        [sys.executable, INTERFACE], env=clean_environment(), cwd=tmp_path, input="", timeout=PATIENCE
    )
    assert missing_from(json.loads(now.stdout), old) == []


def test_its_mitmproxy_script_and_health_routes_work(released, lab):
    guard, server = lab.new_guard().in_stock("mitmdump", "ingress"), lab.mcp()
    shutil.copy(released.source / "addons" / "ingress.py", guard.script)
    guard.start({"ingress": {"listen": ANY_PORT}, "health": {"listen": ANY_PORT}})
    result_of(guard, server, "read_note", name="plan")
    refusal_in(result_of(guard, server, "delete_note", name="plan"))
    assert server.ran == ["read_note"]
    for route in ("healthz", "readyz", "metrics"):
        assert httpx.get(f"http://{guard.address('health')}/{route}", trust_env=False).status_code == 200
