"""How quick the console's page is on a long log, in headless Chromium.

python -m benchmarks.console [RECORDS]
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from playwright.sync_api import Page, sync_playwright

from benchmarks.audit import write_log
from benchmarks.tables import print_table

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


def steps(page: Page, url: str, oldest_trace: str, calls: int) -> dict[str, Callable[[], object]]:
    def first_rows() -> None:
        page.goto(url)
        page.wait_for_selector("#decisions summary")

    def search(text: str, fate: str, until: str) -> None:
        page.evaluate(f"location.hash = 'text={text}&fate={fate}'")
        page.wait_for_function(f"(list) => {until}", arg=page.query_selector("#decisions .list"))

    def open_a_row() -> None:
        page.click("#decisions summary")
        page.wait_for_selector(".detail dl")

    def reload() -> None:
        page.reload()
        page.wait_for_selector(".fall")

    return {
        "The latest calls are on the page": first_rows,
        "The whole log has been read": lambda: page.wait_for_selector(
            f"#decisions .count:text-is('{calls:,}')"
        ),
        "A filter that only the oldest call matches": lambda: search(
            oldest_trace, "", "list.children.length == 1"
        ),
        "Opening that call": open_a_row,
        "A filter that nothing matches": lambda: search("nothing", "", "list.children.length == 0"),
        "Two words and a result": lambda: search("helper+tool_7", "denied", "list.children.length == 100"),
        "A reload, until the waterfall is drawn": reload,
    }


def main(records: int) -> None:
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    if program is None:
        sys.exit("This benchmark needs chromium on PATH.")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        write_log(Path(folder), records)
        oldest = min(Path(folder).glob("audit*.jsonl"))
        with oldest.open() as file:
            trace = re.search(r'"trace_id":"(\w+)"', file.read(4096))[1]
        browser = playwright.chromium.launch(executable_path=program, args=[*OFFLINE, "--no-proxy-server"])
        page = browser.new_page(locale="en-US", bypass_csp=True)
        page.set_default_timeout(600_000)
        command = [sys.executable, "-m", "npamp_guard", "console", f"{folder}/audit.jsonl"]
        with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as console:
            try:
                rows = []
                for name, step in steps(
                    page, console.stderr.readline().split()[-1], trace, records // 2
                ).items():
                    began = time.perf_counter()
                    step()
                    took, [reader] = time.perf_counter() - began, console.children()
                    cpu, memory = sum(reader.cpu_times()[:2]), reader.memory_info().rss / 1e6
                    rows.append([name, f"{took:.2f}", f"{cpu:.2f}", f"{memory:.0f}"])
            finally:
                console.terminate()
    print_table([f"On {records:,} records", "Seconds", "The reader's CPU seconds so far", "Its MB"], rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
