"""An app that writes to a WebSocket and hangs up at once, as one that is exiting does."""

import json
import threading

import pytest
from websockets.frames import Frame, Opcode
from websockets.sync.server import serve

from tests.harness import wait_for


@pytest.fixture
def server():
    """Its address, and the messages of each session that has ended."""
    sessions = []

    def listen(socket):
        sessions.append([json.loads(message) for message in socket])

    with serve(listen, "127.0.0.1", 0, subprotocols=["mcp"]) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{listening.socket.getsockname()[1]}", sessions


@pytest.mark.parametrize("paired", [False, True])
def test_each_message_is_judged_and_only_the_allowed_arrive(launcher, connect, server, paired):
    guard, (address, sessions) = launcher.pair().ingress if paired else launcher.guard(), server
    app = connect(guard, tunnel_to=address)
    app.sendall(
        f"GET /mcp HTTP/1.1\r\nHost: {address}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        f"Sec-WebSocket-Key: {'A' * 22}==\r\nSec-WebSocket-Version: 13\r\n"
        "Sec-WebSocket-Protocol: mcp\r\n\r\n".encode()
    )
    assert b" 101 " in app.recv(4096)
    allowed = [
        {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": number}}
        for number in range(20)
    ]
    denied = {"jsonrpc": "2.0", "id": 1, "method": "files/delete"}
    frames = [
        Frame(Opcode.TEXT, json.dumps(each).encode()) for each in (*allowed[:10], denied, *allowed[10:])
    ]
    app.sendall(b"".join(frame.serialize(mask=True) for frame in (*frames, Frame(Opcode.CLOSE, b""))))
    app.close()

    assert wait_for(lambda: sessions) == [allowed]
    assert [each["decision"] for each in guard.decisions(method="files/delete")] == ["deny"]
    assert len(guard.decisions(method="notifications/cancelled")) == len(allowed)
    assert "Traceback" not in guard.stderr
