"""`make bench`, or `python -m benchmarks.run [PART…]`. It prints the tables of docs/performance.md."""

import asyncio
import itertools
import resource
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median, quantiles

import uvloop

from benchmarks import client
from benchmarks.policy import decisions
from benchmarks.setups import Bench, Setup
from benchmarks.tables import print_table, with_quartiles

FASTMCP_PYTHON = Path(".venv-bench/bin/python").absolute()
CONNECTIONS, ROUNDS, TURNS, CALLS_A_TURN = 32, 15, 6, 256
SCALING_ROUNDS = 7
SPARSE_CALLS, SPARSE_PAUSE_SECONDS = 25, 0.02


async def one_round(setups: list[Setup], clients: list[list[client.Client]]) -> list[tuple[float, ...]]:
    """The setups take short turns, so that a change in the machine's speed falls on all alike.

    CPU is counted over the whole round, and so includes what a process does between its turns.
    """
    before, seconds = [setup.cpu_seconds() for setup in setups], [0.0] * len(setups)
    latencies: list[list[float]] = [[] for _ in setups]
    for _, at in itertools.product(range(TURNS), range(len(setups))):
        began = time.perf_counter()
        latencies[at] += await client.calls(clients[at], CALLS_A_TURN)
        seconds[at] += time.perf_counter() - began
    spent = [setup.cpu_seconds() - cpu for setup, cpu in zip(setups, before, strict=True)]
    figures = []
    for cpu, took, times in zip(spent, seconds, latencies, strict=True):
        centiles = quantiles(times, n=100)
        figures.append((cpu / len(times) * 1e6, len(times) / took, centiles[49], centiles[98]))
    return figures


async def compare(setups: list[Setup], clients: list[list[client.Client]]) -> None:
    _warm_up, *measured = [await one_round(setups, clients) for _ in range(ROUNDS + 1)]
    rounds = {setup.name: own for setup, own in zip(setups, zip(*measured, strict=True), strict=True)}
    bare = [figures[0] for figures in rounds[setups[1].name]]
    rows = []
    for setup in setups:
        cpu, rate, *latencies = map(median, zip(*rounds[setup.name], strict=True))
        ratios = [figures[0] / base for figures, base in zip(rounds[setup.name], bare, strict=True)]
        cost = [f"{cpu:,.0f}", with_quartiles(ratios)]
        times = [f"{latency * 1000:.1f}" for latency in latencies]
        memory = " + ".join(map(str, setup.megabytes()))
        rows.append([setup.name, *(cost if setup.processes else ["", ""]), f"{rate:,.0f}", *times, memory])
    heads = ["Setup", "CPU µs a call", "Against bare", "Calls/s", "p50 ms", "p99 ms", "MB"]
    print_table(heads, rows)


async def compare_sparse(setups: list[Setup], callers: list[client.Client]) -> None:
    """One call at a time, with pauses, as a single agent makes them."""
    spent, latencies = [0.0] * len(setups), [list[float]() for _ in setups]
    for _, at in itertools.product(range(ROUNDS), range(len(setups))):
        before = setups[at].cpu_seconds()
        for _ in range(SPARSE_CALLS):
            latencies[at].append(await callers[at].call())
            await asyncio.sleep(SPARSE_PAUSE_SECONDS)
        spent[at] += setups[at].cpu_seconds() - before
    rows = []
    for setup, cpu, times in zip(setups, spent, latencies, strict=True):
        cost = [f"{cpu / len(times) * 1e6:,.0f}", f"{cpu / spent[1]:.2f}"] if setup.processes else ["", ""]
        rows.append([setup.name, *cost, f"{median(times) * 1000:.1f}"])
    print_table(["One call at a time", "CPU µs a call", "Against bare", "p50 ms"], rows)


async def calls(bench: Bench) -> None:
    setups = [bench.direct(), bench.bare(), bench.guard(), bench.pair()]
    # The lean server accepts whatever is posted to it, and so stands in for a collector.
    tracing = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{bench.server}/0/traces"}
    setups += [bench.guard("One guard, tracing", tracing), bench.pair("A pair, tracing", tracing)]
    if FASTMCP_PYTHON.exists():
        setups.append(bench.fastmcp(FASTMCP_PYTHON))
    clients = [await client.sessions(setup, CONNECTIONS) for setup in setups]
    await compare(setups, clients)
    await compare_sparse(setups, [own[0] for own in clients])


async def events(bench: Bench) -> None:
    setups = [bench.direct(), bench.bare(streaming=True), bench.guard(), bench.pair()]
    rounds = [[await client.events(setup, 30_000) for setup in setups] for _ in range(ROUNDS)]
    rates = [median(rates) for rates in zip(*rounds, strict=True)]
    rows = [
        [setup.name, f"{rate:,.0f}", f"{rate / rates[1]:.2f}"]
        for setup, rate in zip(setups, rates, strict=True)
    ]
    print_table(["Setup", "Events/s", "Against bare"], rows)


async def download(bench: Bench) -> None:
    pair = bench.pair()
    [caller], reader = await client.sessions(pair, 1), await client.Client().open(pair)
    idle = median(await client.calls([caller], 500))
    before = peak = pair.megabytes()
    received, latencies, began = 0, [], time.perf_counter()
    async for piece in reader.pieces(f"/{1 << 14}/download"):
        if (received + len(piece)) >> 22 != received >> 22:  # stop reading, every 4 MiB
            latencies.append(await caller.call())
            await asyncio.sleep(0.1)
            peak = list(map(max, peak, pair.megabytes()))
        received += len(piece)
    assert received >= 1 << 30
    growth = " + ".join(str(after - at_first) for at_first, after in zip(before, peak, strict=True))
    waits = [f"{wait * 1000:.1f}" for wait in (idle, median(latencies), quantiles(latencies, n=100)[98])]
    heads = ["1 GiB took", "Growth, MB", "A call before, ms", "Meanwhile, p50", "Meanwhile, p99"]
    print_table(heads, [[f"{time.perf_counter() - began:.0f} s", growth, *waits]])


async def endurance(bench: Bench) -> None:
    pair = bench.pair()
    rows = [["At the start", *pair.megabytes()]]
    held = await client.open_streams(pair, 1000)
    rows.append(["With 1,000 streams open", *pair.megabytes()])
    clients = await client.sessions(pair, 25)
    for done in range(50_000, 200_001, 50_000):
        await client.calls(clients, 50_000)
        rows.append([f"And after {done:,} calls", *pair.megabytes()])
    assert len(held) == 1000
    print_table(["Memory, MB", "Ingress", "Egress"], rows)


async def scaling(bench: Bench) -> None:
    pair = bench.pair()
    [caller] = await client.sessions(pair, 1)
    servers = itertools.count(1)

    async def streams(count: int) -> None:
        for each in await client.open_streams(pair, count):
            each.close()
        await asyncio.sleep(0.5)

    works = {
        "Bytes in a call": (1_000_000, caller.call),
        "Streams opened and closed": (200, streams),
        "Tools in a new server's list": (
            500,
            lambda count: caller.rpc("tools/list", {}, f"/{'0' * next(servers)}{count}/mcp"),
        ),
    }

    async def cost(work: Callable[[int], Awaitable[object]], count: int, repeats: int) -> float:
        cpu = pair.cpu_seconds()
        for _ in range(repeats):
            await work(count)
        return (pair.cpu_seconds() - cpu) / repeats * 1000

    rows = []
    for name, (size, work) in works.items():
        # Each round does the same amount of work at both sizes.
        _warm_up, *rounds = [
            (await cost(work, size, 10), await cost(work, 10 * size, 1)) for _ in range(SCALING_ROUNDS + 1)
        ]
        costs = (f"{median(each):,.0f}" for each in zip(*rounds, strict=True))
        ratio = with_quartiles((large / small for small, large in rounds), ".1f")
        rows.append([name, f"{size:,}", *costs, ratio])
    print_table(["Through a pair", "Size", "CPU ms", "At ten times the size", "Ratio"], rows)


PARTS = {part.__name__: part for part in (calls, decisions, events, download, endurance, scaling)}

if __name__ == "__main__":
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_000), most))
    for name in sys.argv[1:] or PARTS:
        with Bench() as started:
            uvloop.run(PARTS[name](started))
