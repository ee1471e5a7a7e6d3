"""Understanding a run in a browser, from its audit log."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.console.browsing import address_in, expect, next_polls, opened, rows, search
from tests.e2e.operating import refusal_in, result_of
from tests.evidence.logs import DENY, open_evidence, record_call, tool_call
from tests.evidence.runs import write_busy_run
from tests.harness import ALLOW_ALL, DEFAULT, PATIENCE, call, clean_environment, effects, together
from tests.harness.guards import COMMAND

SLOW_TOOL_APP = Path(__file__).with_name("slow_tool_app.py")


@contextlib.contextmanager
def standalone(browser, folder, *arguments):
    """The page of `npamp-guard console`."""
    command = [*COMMAND, "console", *arguments]
    with subprocess.Popen(
        command, cwd=folder, env=clean_environment(), stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            with opened(browser, address_in(process.stderr.readline())) as page:
                yield page
        finally:
            process.terminate()
        assert process.wait(PATIENCE) == 0


def colour_of(locator):
    return locator.evaluate("(element) => getComputedStyle(element).getPropertyValue('--tone')")


def test_a_short_run_can_be_opened_afterwards(browser, lab):
    (lab.folder / "WARD.md").write_text(DEFAULT)
    app = "import sys, urllib.request as r; r.urlopen(r.Request(sys.argv[1], method='PURGE'))"
    run = lab.cli("run", "--console", "--", sys.executable, "-c", app, lab.raw().origin)
    assert "npamp-guard console" in run.stderr.splitlines()[-1]
    with standalone(browser, lab.folder) as page:
        expect(page.locator("#status")).to_have_text("following the log")
        rows(page, "PURGE").click()
        expect(rows(page)).to_contain_text([re.compile("Denied by the ingress.*Remedy.*WARD.md", re.DOTALL)])


def test_an_egress_refusal_is_the_calls_fate_and_would_deny_is_not_a_denial(browser, lab):
    lenient = effects(destructive="deny", rules=[{"match": {"tool": "tidy_up"}, "decision": "allow"}])
    pair = lab.pair(DEFAULT, egress_policy=lenient)
    pair.ingress.restart({"observe": True, "console": {}})
    server = lab.mcp()
    refusal_in(result_of(pair, server, "delete_note", name="plan"))
    assert not result_of(pair, server, "tidy_up").get("isError")

    with opened(browser, address_in(pair.ingress.stderr)) as page:
        would, denied = (rows(page, name).locator(".result .tag") for name in ("tidy_up", "delete_note"))
        expect(would).to_have_text("would deny")
        expect(denied).to_have_text("denied")
        assert colour_of(would) != colour_of(denied)
        search(page, "", "denied")
        expect(rows(page)).to_have_count(1)
        rows(page).click()
        remedy = re.escape(str(pair.egress.policy_path))
        expect(rows(page)).to_contain_text(
            re.compile(f"Denied by the egress.*is destructive.*{remedy}", re.DOTALL)
        )
    with standalone(browser, lab.folder, pair.ingress.audit_path, pair.egress.audit_path) as page:
        rows(page, "delete_note").click()
        expect(rows(page, "delete_note")).to_contain_text("egress, the app's request: deny")


def test_every_workers_calls_are_shown(browser, lab):
    guard, server = lab.guard(ALLOW_ALL, arguments=["--console", "--workers", "2"]), lab.raw()
    with opened(browser, address_in(guard.stderr)) as page:
        for number in range(24):
            with guard.client() as client:
                client.get(f"{server.origin}/{number}")
        expect(rows(page)).to_have_count(24)
    assert all(b'"decision"' in log.read_bytes() for log in guard.folder.glob("audit.worker-?.jsonl"))


def test_the_waterfall_of_a_real_agent(browser, lab):
    pair, server = lab.pair(ALLOW_ALL, arguments=["--console"]), lab.mcp()
    prompt = together(call("read_note", name="plan"), call("think", seconds=0.8), call("read_note", name=5))
    lab.maf(pair).call(SLOW_TOOL_APP, "run", prompt=prompt, model_url=lab.model().url, mcp=server.url)
    with standalone(browser, lab.folder, pair.ingress.audit_path, pair.egress.audit_path) as page:
        bars = page.locator(".fall")
        expect(bars.filter(has_text="think")).to_contain_text("local tool, until its result came back")
        expect(page.locator("#waterfall option")).to_have_count(1)
        drawn = bars.evaluate_all(
            "bars => bars.map((bar) => [bar.dataset.depth, bar.innerText.split('\\n')[0]])"
        )
        turn = drawn.index(["0", "chat scripted"])
        assert [depth for depth, _ in drawn[turn:]] == ["0", "1", "1", "1", "0"]
        widths = {
            name: bars.filter(has_text=name).locator(".span").bounding_box()["width"]
            for name in ("think", "listen")
        }
        assert widths["think"] > 10 * widths["listen"]
    assert re.search(
        r"└ execute_tool think .* ([89]\d\d\.\d ms|\d s) +local tool",
        lab.cli("trace", pair.ingress.audit_path).stdout,
    )


@pytest.fixture(scope="module")
def busy(module_lab, browser):
    """A log that is being written, and its page."""
    folder = module_lab.folder
    write_busy_run(folder)
    with (
        contextlib.closing(open_evidence(folder, run_id="live")) as evidence,
        standalone(browser, folder, evidence.path) as page,
    ):
        expect(page.locator(".fall").first).to_be_visible()
        yield evidence, page


def test_the_waterfall_keeps_the_slowest_call_shows_failures_and_does_not_jump(busy):
    evidence, page = busy
    bars = page.locator(".fall")
    expect(page.locator("#waterfall .count")).to_contain_text("the latest and slowest 1,020")
    expect(bars.filter(has_text="slowest")).to_have_count(1)
    failed, fine = (bars.filter(has_text=name).last.locator(".span") for name in ("broken", "read_note"))
    assert colour_of(failed) != colour_of(fine)
    record_call(evidence, tool_call("another_run"))
    expect(page.locator("#waterfall option")).to_have_count(2)
    next_polls(page)
    assert page.get_by_label("Run or agent").input_value() == "busy"


def test_a_detail_stays_under_traffic_and_has_the_whole_name(busy):
    evidence, page = busy
    name = "a_name_" + "that_goes_on_" * 15
    record_call(evidence, tool_call(name), DENY)
    row = rows(page, name[:20])
    row.locator("summary").click()
    expect(row.locator(".detail")).to_contain_text(f"tools/call {name}")
    page.mouse.move(0, 0)
    before = row.bounding_box()
    for _ in range(150):
        record_call(evidence)
    expect(page.get_by_role("button", name="Show 150 newer")).to_be_visible()
    assert row.bounding_box() == before and row.locator(".detail").is_visible()
    page.get_by_role("button", name="Show 150 newer").click()
    expect(row).to_have_count(0)


def test_filters_reach_the_whole_log_and_survive_a_reload(busy):
    _, page = busy
    search(page, "HELPER  slowest mcp")
    expect(rows(page)).to_have_text([re.compile("slowest")])
    rows(page).click()
    trace = rows(page).locator("dt:text-is('Trace') + dd").inner_text()
    search(page, trace[:12], "failed")
    page.reload()
    expect(rows(page)).to_have_text([re.compile("broken.*failed")])
    assert page.get_by_label("Filter by text").input_value() == trace[:12]


def test_fields_and_events_that_the_page_has_no_name_for_are_shown(busy):
    evidence, page = busy
    evidence.note("door_opened", where={"floor": 3, "rooms": ["attic"]})
    search(page, "attic")
    rows(page, "door opened").click()
    expect(rows(page).locator(".detail")).to_contain_text("WhereFloor3Roomsattic")


def test_a_peer_that_has_returned_still_says_when_and_why_it_was_lost(page, pair):
    peers = page.locator("#peers")
    expect(peers).to_contain_text("connected")
    pair.egress.stop()
    expect(peers).to_contain_text("Last try")
    pair.egress.start()
    expect(peers).to_contain_text(re.compile(r"connectedLost\d\d:\d\d:\d\d: .*shutting down.*Back"))
    peers.get_by_role("button", name="History").click()
    expect(rows(page)).to_have_text([re.compile("peer returned"), re.compile("peer lost.*shutting down")])
