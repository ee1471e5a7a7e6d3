"""How soon a pair serves again once a fault has ended, and how soon a server learns that its caller left."""

import contextlib
import resource
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.tables import print_table
from tests.harness import Lab, wait_for
from tests.harness.raw import Exchange
from tests.harness.witness import Witness
from tests.state.stores import RedisServer

FAULT_SECONDS = 8  # long enough for every pause between attempts to reach its longest


def main(lab: Lab) -> None:
    redis = lab.enter_context(contextlib.closing(RedisServer(lab.folder)))
    pair, witness, rows = lab.pair(tapped=True, state=redis.url), Witness(lab), []
    host, _, port = pair.egress.address("egress").rpartition(":")

    def measure(name: str, begin: Callable[[], object], end: Callable[[], object]) -> None:
        assert witness.call(pair) is None
        begin()
        time.sleep(FAULT_SECONDS)
        assert witness.call(pair) is not None
        began = time.monotonic()
        end()
        wait_for(lambda: witness.call(pair) is None)
        rows.append([name, f"{time.monotonic() - began:.1f}"])

    def limit_files(size: int) -> None:
        resource.prlimit(pair.egress.process.pid, resource.RLIMIT_FSIZE, (size, -1))

    def flood() -> None:
        for _ in range(600):
            with contextlib.suppress(ConnectionError):
                lab.enter_context(socket.create_connection((host, int(port)))).send(b"\x16\x03\x01")
        pair.link.cut()

    measure("The egress is killed, and started again", pair.egress.kill, pair.egress.start)
    measure("The ingress is killed, and started again", pair.ingress.kill, pair.ingress.start)
    measure("The link is silent", pair.link.stall, pair.link.resume)
    measure("The log cannot grow", lambda: limit_files(1), lambda: limit_files(-1))
    measure("Redis is down", redis.close, redis.start)

    flood()
    began = time.monotonic()
    wait_for(lambda: witness.call(pair) is None)
    rows.append(["The link is lost amid 600 stalled handshakes", f"{time.monotonic() - began:.1f}"])

    noticed: list[float] = []

    def wait_for_the_caller(exchange: Exchange) -> None:
        exchange.start()
        exchange.caller_left()
        noticed.append(time.monotonic())

    witness.on_call = wait_for_the_caller
    with pair.client() as client, client.stream("GET", witness.url):
        began = time.monotonic()
    rows.append(["A caller leaves; until its server sees it", f"{wait_for(lambda: noticed)[0] - began:.1f}"])
    print_table(["Fault", "Seconds to recover"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as started:
        main(started)
