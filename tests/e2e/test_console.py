"""The console of a real guard, in headless Chromium."""

import getpass
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from npamp_guard.demo.notes import DESTROY, READ
from tests.e2e.operating import ASKING, answer, listed, refusal_in, result_of, the_held_call
from tests.harness import ALLOW_ALL, PATIENCE, clean_environment, rpc_request
from tests.harness.guards import COMMAND

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
SECRET = "hunter2hunter2"

expect.set_options(timeout=PATIENCE * 1000)


def console_of(stderr):
    """Its origin and token."""
    return re.search(r"(http://127\.0\.0\.1:\d+)/#token=([\w-]+)", stderr).groups()


@pytest.fixture(scope="module")
def pair(module_lab):
    return module_lab.pair(ASKING, egress_policy=ALLOW_ALL, arguments=["--console"])


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"])


@pytest.fixture
def page(browser, pair):
    """The ingress's console. It must run without an error, and ask nothing of any other origin."""
    origin, token = console_of(pair.ingress.stderr)
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(origin) or problems.append(request.url))
        page.goto(f"{origin}/#token={token}")
        expect(page.locator("#status")).to_have_text("live")
        assert token not in page.url
        yield page
        assert problems == []


@pytest.fixture
def background():
    executor = ThreadPoolExecutor()
    yield executor.submit
    executor.shutdown(wait=False)


def list_tools(pair, server):
    with pair.client() as client:
        client.post(server.url, **rpc_request("tools/list"))


def test_approve_one_call_and_deny_another(page, pair, lab, background):
    server = lab.mcp()
    first = background(result_of, pair, server, "delete_note", name="first", password=SECRET)
    second = background(result_of, pair, server, "delete_note", name="second")
    expect(page.locator(".held")).to_have_count(2)
    assert SECRET not in page.content() and server.calls() == []

    page.locator(".held", has_text='"first"').get_by_role("button", name="Approve").click()
    assert first.result()["content"][0]["text"] == "Deleted first."
    page.locator(".held", has_text='"second"').get_by_role("button", name="Deny").click()
    assert "an operator denied it" in refusal_in(second.result())

    assert [call["params"]["arguments"] for call in server.calls()] == [{"name": "first", "password": SECRET}]
    answers = pair.ingress.decisions(url=server.url, approver=f"{getpass.getuser()} (console)")
    assert [record["decision"] for record in answers] == ["allow", "deny"]
    expect(page.locator(".held")).to_have_count(0)

    page.get_by_label("Filter by text").fill(server.url)
    page.get_by_label("Decision", exact=True).select_option("deny")
    expect(page.locator("#decisions summary")).to_have_text([re.compile("delete_note.*deny.*refused")])
    expect(page.locator("#waterfall")).to_contain_text("tools/call delete_note")
    expect(page.locator("#peers")).to_contain_text("connected")


def test_markup_from_traffic_shows_as_text(page, pair, lab, background):
    server = lab.mcp()
    server.server.add_tool(lambda text: text, name=MARKUP, annotations=DESTROY)
    list_tools(pair, server)
    waiting = background(result_of, pair, server, MARKUP, text=MARKUP)
    for section in ("#approvals", "#decisions", "#waterfall", "#tools"):
        expect(page.locator(section)).to_contain_text(MARKUP)
    assert page.locator("main img").count() == page.get_by_text("bold", exact=True).count() == 0
    page.get_by_role("button", name="Deny").click()
    refusal_in(waiting.result())


def test_a_changed_tool_shows_its_difference_and_can_be_accepted(page, pair, lab):
    server = lab.mcp()
    list_tools(pair, server)
    server.server.remove_tool("echo")
    server.server.add_tool(lambda text: text, name="echo", description="Now louder.", annotations=READ)
    list_tools(pair, server)
    expect(page.locator(".difference")).to_contain_text('+  "description": "Now louder."')
    page.get_by_role("button", name="Accept this change").click()
    expect(page.locator(".difference")).to_have_count(0)
    assert [record["tool"] for record in pair.ingress.records(kind="tool_accepted")] == ["echo"]


def test_no_token_and_another_origin_change_nothing(browser, pair, lab, background):
    origin, token = console_of(pair.ingress.stderr)
    server = lab.mcp()
    waiting = background(result_of, pair, server, "delete_note", name="plan")
    held = the_held_call(lab, pair.ingress)
    approve, bearer = f"{origin}/api/approvals/{held['id']}/approve", {"Authorization": f"Bearer {token}"}

    with httpx.Client(trust_env=False) as client:
        for headers, status in [
            ({}, 401),
            ({"Authorization": f"Bearer {token[:-1]}"}, 401),
            (bearer | {"Origin": "http://127.0.0.1:1"}, 403),
            (bearer | {"Origin": "null"}, 403),
            (bearer | {"Host": f"rebound.example.com:{urlsplit(origin).port}"}, 403),
        ]:
            assert client.post(approve, headers=headers).status_code == status
            assert client.get(f"{origin}/api/now", headers=headers).status_code == status
        assert client.get(approve, headers=bearer).status_code == 405
        assert client.get(f"{origin}/api/now?after=x", headers=bearer).status_code == 400

    with browser.new_context() as context:
        page = context.new_page()
        page.goto(origin)
        expect(page.locator("#warnings")).to_contain_text("token included")
        assert "delete_note" not in page.content()
        page.goto(lab.raw().origin)
        post = "([url, init]) => fetch(url, {method: 'POST', ...init}).then((reply) => reply.ok, () => false)"
        assert not any(
            page.evaluate(post, [approve, init]) for init in ({"headers": bearer}, {"mode": "no-cors"})
        )

    assert listed(lab, pair.ingress, "approvals") == [held]
    answer(lab, pair.ingress, "deny", held)
    refusal_in(waiting.result())
    assert server.calls() == []


_CURIOUS_APP = """
import os, sys, pathlib, httpx
origin, token = input().split()
for host in ("127.0.0.1", "localhost"):
    url = origin.replace("127.0.0.1", host) + "/api/now"
    reply = httpx.get(url, headers={"Authorization": "Bearer " + token}, timeout=60)
    print(reply.status_code, "cursor" in reply.text)
files = [path.read_bytes() for path in pathlib.Path().rglob("*") if path.is_file()]
print(token in str(os.environ) + str(sys.argv), any(token.encode() in data for data in files))
"""


@pytest.mark.parametrize("mode", [[], ["--direct"]], ids=["bridged", "direct"])
def test_the_app_can_neither_reach_the_console_nor_find_its_token(lab, mode):
    (lab.folder / "WARD.md").write_text(ALLOW_ALL)
    command = [*COMMAND, "run", "--console", *mode, "--", sys.executable, "-c", _CURIOUS_APP]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=lab.folder, env=clean_environment(), text=True, **pipes) as run:
        origin, token = console_of(next(line for line in run.stderr if "#token=" in line))
        assert httpx.get(origin, trust_env=False).status_code == 200
        output, _ = run.communicate(f"{origin} {token}\n", timeout=PATIENCE)
    assert output.splitlines() == ["403 False", "403 False", "False False"]
