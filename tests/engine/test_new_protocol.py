"""A protocol that exists only here works with one line in the registry.

Its requests are `{"toy": VERB}`. Its replies are lines, and a line `DO verb` asks the app to do that.
"""

import json
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from npamp_guard.core.adapter import Exchange, ParsedRequest, StreamInspector
from npamp_guard.core.calls import Effect, Origin
from npamp_guard.core.errors import CutShort
from npamp_guard.core.messages import Response
from npamp_guard.protocols import registry
from tests.engine.dialogue import guard, read_all
from tests.harness.policies import DEFAULT, effects

__all__ = ["guard"]

EFFECTS = {"look": Effect.READ_ONLY, "smash": Effect.DESTRUCTIVE}


class Errors:
    def refusal(self, verdict):
        return Response(200, (), b"NO %b\n" % verdict.rule.encode())

    def failure(self, failure):
        return Response(200, (), self.interruption(failure.explanation))

    def interruption(self, message):
        return b"OOPS\n"


@dataclass
class Line:
    raw: bytes


class Lines:
    rest = b""

    def feed(self, chunk):
        *lines, self.rest = (self.rest + chunk).split(b"\n")
        return [Line(line + b"\n") for line in lines]

    def finish(self):
        return [Line(self.rest)] if self.rest else []


class Inspector(StreamInspector):
    rewrites = True
    interruption = Errors.interruption

    def __init__(self, context):
        self.context = context

    def splitter(self, limit):
        return Lines()

    async def frame(self, line):
        word, _, verb = line.raw.decode().strip().partition(" ")
        asked = word == "DO" and replace(
            self.context.call, method=verb, effect=EFFECTS[verb], origin=Origin.SERVER
        )
        return b"SKIP\n" if asked and await self.context.check(asked) else line.raw


class ToyExchange(Exchange):
    async def inspector(self, head, calls):
        return Inspector(calls[0])


class Toy:
    def recognise(self, request, document, plain):
        if not isinstance(document, dict) or "toy" not in document:
            return None
        call = replace(plain, protocol="toy", method=document["toy"], effect=EFFECTS[document["toy"]])
        return ParsedRequest("toy", (call,), ToyExchange(Errors()), document)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "ADAPTERS", (Toy(), *registry.ADAPTERS))


async def test_it_is_recognised_judged_and_refused_in_its_own_format(guard):
    g = await guard(DEFAULT)
    assert (await g.request({"toy": "smash"})).body == b"NO effects.destructive\n"
    assert g.server.heard == []
    assert [(each["protocol"], each["method"]) for each in g.decisions()] == [("toy", "smash")]


async def test_its_replies_are_inspected_in_its_own_framing(guard):
    g = await guard(DEFAULT)
    server = g.server.will_stream(headers=())
    response = await g.request({"toy": "look"})
    for piece in (b"hello\nDO lo", b"ok\nDO sm", b"ash\nbye\n"):
        server.feed(piece)
    server.end(CutShort("the line went dead"))
    assert await read_all(response) == b"hello\nDO look\nSKIP\nbye\nOOPS\n"
    assert [each["decision"] for each in g.decisions(origin="server")] == ["allow", "deny"]
    assert json.loads(g.server.heard[0]) == {"toy": "look"}


async def test_a_rule_can_name_its_calls(guard):
    g = await guard(effects(rules=[{"id": "no-looking", "match": {"method": "look"}, "decision": "deny"}]))
    assert (await g.request({"toy": "look"})).body == b"NO no-looking\n"
