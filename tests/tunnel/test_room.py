"""When an ingress asks the egress for memory before it sends a request."""

import asyncio

import pytest

from npamp_guard.core.calls import Protocol
from npamp_guard.tunnel.link.room import Room
from tests.tunnel.bench import Server, delivery


@pytest.mark.parametrize(
    ("size", "at_once", "asked"), [(400_000, 3, 0), (900_000, 1, 0), (900_000, 3, 2), (2_000_000, 1, 1)]
)
async def test_only_a_small_request_or_a_lone_medium_one_goes_unasked(
    bench, monkeypatch, size, at_once, asked
):
    questions, ask, server = [], Room.ask, Server()
    monkeypatch.setattr(Room, "ask", lambda *arguments: questions.append(arguments) or ask(*arguments))
    dialler = await bench.pair(server)
    await dialler.send(delivery(b"hello", Protocol.HTTP))

    await asyncio.gather(*(dialler.send(delivery(bytes(size), Protocol.HTTP)) for _ in range(at_once)))

    assert len(questions) == asked
    assert [len(each.request.body) for each in server.got[1:]] == [size] * at_once
