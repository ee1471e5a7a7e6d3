"""A real guard's console in headless Chromium."""

import contextlib
import re

from playwright.sync_api import expect

from tests.harness import rpc_request

WIDE, NARROW = {"width": 1440, "height": 900}, {"width": 360, "height": 640}

expect.set_options(timeout=15000)


def console_of(stderr):
    """The origin and token that were printed last."""
    return re.findall(r"(http://127\.0\.0\.1:\d+)/#token=([\w-]+)", stderr)[-1]


def address_in(stderr):
    return "{}/#token={}".format(*console_of(stderr))


@contextlib.contextmanager
def opened(browser, url, viewport=WIDE, **options):
    """The page must run without an error, and ask nothing of any other origin."""
    origin = re.match(r"http://[^/]+", url)[0]
    with browser.new_context(viewport=viewport, **options) as context:
        page, problems = context.new_page(), []

        def logged(message):
            if message.type == "error" and not message.text.startswith("Failed to load resource"):
                problems.append(message.text)

        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", logged)
        page.on("request", lambda request: request.url.startswith(origin) or problems.append(request.url))
        page.goto(url)
        yield page
        assert problems == []


def card(page, text):
    return page.locator(".held", has_text=text)


def rows(page, text=None):
    return page.locator("#decisions details", has_text=text)


def search(page, text, result=""):
    page.get_by_label("Filter by text").fill(text)
    page.get_by_label("Result").select_option(result)


def next_polls(page, count=2):
    for _ in range(count):
        with page.expect_response(re.compile("api/calls")):
            pass


def list_tools(through, server):
    with through.client() as client:
        client.post(server.url, **rpc_request("tools/list"))
