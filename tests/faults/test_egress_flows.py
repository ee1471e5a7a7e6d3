"""What another addon of a stock egress can do to a request, and how long its flow keeps the body."""

import contextlib

import pytest

from npamp_guard.proxy.limits import SHOWN_BODY_BYTES
from tests.harness import ALLOW_ALL, DEFAULT

ADDON = """
from mitmproxy import http

def request(flow):
    flow.metadata["seen"] = len(flow.request.raw_content)
    if flow.request.path == "/edit":
        flow.request.content += b"!"
    elif flow.request.path == "/kill":
        flow.kill()
    elif flow.request.path == "/escalate":
        flow.request.method = "PURGE"  # unknown, and so destructive
    elif flow.request.path == "/answer":
        flow.response = http.Response.make(200, b"from the addon")

def response(flow):
    flow.response.headers["x-sizes"] = f"{flow.metadata['seen']} {len(flow.request.raw_content or b'')}"
"""


@pytest.fixture
def near(lab, request):
    """The ingress, whose egress has the addon."""
    near = lab.new_guard(ALLOW_ALL, "ingress")
    far = lab.new_guard(DEFAULT, "egress").in_stock("mitmdump", "egress")
    (script := far.folder / "other.py").write_text(ADDON)
    far.command[1:1] = ["-s", script]
    return lab.start_pair(near, far, limits=getattr(request, "param", {})).ingress


def test_a_large_body_is_shown_and_sent_but_not_kept(lab, near):
    server, large = lab.raw(), SHOWN_BODY_BYTES + 1

    with near.client() as client:
        replies = [
            client.post(server.origin + path, content=b"a" * size)
            for path, size in (("/", 10), ("/", large), ("/edit", large))
        ]

    assert [each.headers["x-sizes"] for each in replies] == ["10 10", f"{large} 0", f"{large} 0"]
    assert [len(each.body) for each in server.requests] == [10, large, large + 1]


def test_a_call_that_is_killed_or_edited_into_a_denied_one_never_arrives(lab, near):
    server = lab.raw()
    with near.client() as client:
        killed, escalated, plain = [
            client.post(server.origin + path, content=path) for path in ("/kill", "/escalate", "/")
        ]

    assert killed.is_server_error and escalated.status_code == 403 and plain.is_success
    assert [each.body for each in server.requests] == [b"/"]


def test_a_call_that_an_addon_answers_goes_no_further(lab, near):
    server = lab.raw()
    with near.client() as client:
        assert client.post(server.origin + "/answer", content="hello").text == "from the addon"
    assert server.requests == []


@pytest.mark.parametrize("near", [{"memory_bytes": "16MiB", "request_seconds": 3}], indirect=True)
def test_an_edited_request_holds_no_memory_while_its_reply_lasts(lab, near):
    server = lab.raw(lambda exchange: (exchange.start(), exchange.event({}), exchange.caller_left()))
    with near.client() as client, contextlib.ExitStack() as open_streams:
        for _ in range(4):  # more than that memory holds
            stream = client.stream("POST", server.origin + "/edit", content=b"a" * (3 << 20))
            assert open_streams.enter_context(stream).status_code == 200
