"""What real agents send: long histories, images, and streams paced token by token. CPU against bare mitmdump.

`python -m benchmarks.agents [WORK…]`
"""

import asyncio
import base64
import itertools
import os
import sys
import sysconfig
from pathlib import Path
from statistics import median

import uvloop

from benchmarks import client
from benchmarks.setups import Bench, Setup
from benchmarks.tables import print_table, with_quartiles

ROUNDS, TURNS, HISTORY_BYTES, IMAGE_BYTES, STREAMS, TOKENS = 21, 100, 900_000, 5_000_000, 200, 100
PATH = "/3/v1/chat/completions"
_unique = itertools.count()


def source_code() -> list[str]:
    """Of Python's own library, with its `%20`s and dashes."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-u]*/*.py"))
    text = "".join(path.read_text(errors="replace") for path in files if "test" not in str(path.parent.name))
    size = HISTORY_BYTES // TURNS
    return [text[at : at + size] for at in range(0, TURNS * size, size)]


def request(messages: list[dict]) -> dict:
    return {"model": "m", "stream": True, "messages": messages, "tools": client.TOOLS}


async def ask(connection: client.Client, messages: list[dict], path: str = PATH) -> None:
    reply = b"".join([piece async for piece in connection.pieces(path, request(messages))])
    assert reply.endswith(b"[DONE]\n\n"), reply[-300:]


async def conversation(setup: Setup) -> None:
    """No result has been seen before, by this guard or in this conversation."""
    connection, messages = await client.Client().open(setup), [{"role": "user", "content": "Review this."}]
    for code in source_code():
        call_id = f"call_{next(_unique)}"
        function = {"name": "FileRead", "arguments": f'{{"path": "src/{call_id}.py"}}'}
        messages += [
            {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": call_id, "content": f"# {call_id}\n{code}"},
        ]
        await ask(connection, messages)
    connection.close()


async def images(setup: Setup) -> None:
    connection = await client.Client().open(setup)
    for _ in range(10):
        url = "data:image/png;base64," + base64.b64encode(os.urandom(IMAGE_BYTES * 3 // 4)).decode()
        await ask(
            connection, [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        )
    connection.close()


async def streams(setup: Setup) -> None:
    connections = [await client.Client().open(setup) for _ in range(STREAMS)]
    path, messages = f"/{TOKENS}/paced/v1/chat/completions", [{"role": "user", "content": "Hello"}]
    await asyncio.gather(*(ask(each, messages, path) for each in connections))
    for each in connections:
        each.close()


WORKS = {
    conversation: f"{TURNS} turns of source code, growing to {HISTORY_BYTES // 1000} KB",
    images: f"10 images of {IMAGE_BYTES // 1_000_000} MB",
    streams: f"{STREAMS} streams of {TOKENS} tokens, 20 a second",
}


async def main(bench: Bench) -> None:
    buffering, streaming, guards = bench.bare(), bench.bare(streaming=True), [bench.guard(), bench.pair()]
    rows = []
    for work, name in WORKS.items():
        if sys.argv[1:] and work.__name__ not in sys.argv:
            continue
        rounds = []
        for _ in range(ROUNDS + 1):
            rounds.append([])
            for setup in (streaming if work is streams else buffering, *guards):
                before = setup.cpu_seconds()
                await work(setup)
                rounds[-1].append(setup.cpu_seconds() - before)
        bare = median(costs[0] for costs in rounds[1:])
        ratios = [with_quartiles(costs[at] / costs[0] for costs in rounds[1:]) for at in (1, 2)]
        rows.append([name, f"{bare:.2f}", *ratios])
    print_table(["Work", "Bare, CPU s", "One guard, against bare", "A pair"], rows)


if __name__ == "__main__":
    with Bench() as started:
        uvloop.run(main(started))
