"""A large body is freed with its reservation, and not whenever the garbage collector next runs."""

from tests.harness import ALLOW_ALL

LARGE = 3 << 20
ADDON = """
import gc
from mitmproxy import http

def running():
    gc.disable()

def request(flow):
    if "edit" in flow.request.query:
        flow.request.content += b" "
    if flow.request.path == "/SIDE":
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        held = [len(each) for each in gc.get_referents(*gc.garbage) if isinstance(each, bytes | str)]
        flow.response = http.Response.make(200, str(max(held, default=0)))
"""


def stock(lab, side):
    guard = lab.new_guard(ALLOW_ALL, side).in_stock("mitmdump", side)
    (script := guard.folder / "garbage.py").write_text(ADDON.replace("SIDE", side))
    guard.command += ["-s", script]
    return guard


def test_no_cycle_holds_a_large_request_or_reply(lab):
    pair = lab.start_pair(stock(lab, "ingress"), stock(lab, "egress"))

    # The guard reads a model's reply whole, for its tool calls.
    completion = {"choices": [{"index": 0, "message": {"role": "assistant", "content": "a" * LARGE}}]}
    server = lab.raw(lambda exchange: exchange.reply(completion))
    prompt = {"model": "m", "messages": [{"role": "user", "content": "a" * LARGE}]}
    with pair.client() as client:
        for path in ("/v1/chat/completions", "/v1/chat/completions?edit=1"):
            assert client.post(server.origin + path, json=prompt).json() == completion
        held = {side: int(client.get(f"{server.origin}/{side}").text) for side in ("ingress", "egress")}
    assert max(held.values()) < LARGE, held
