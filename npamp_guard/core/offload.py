"""Work on a large body, done in a thread so that the loop goes on serving other calls and its peers.

Python code hands the GIL back every `SWITCH_SECONDS`. A C function keeps it until it returns, so such work
must still give large inputs to C in pieces.
"""

import asyncio
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from npamp_guard.core.memory import SMALL_BYTES

SWITCH_SECONDS = 0.001  # the loop waits this long for the GIL after each system call; the default is 5 ms
LARGE_BYTES = 1 << 20
_WAKE_SECONDS = 0.0001  # about what a waiting thread needs to wake up

# More threads would only share the one GIL. These two keep a quick job from queueing behind a slow one.
_medium = ThreadPoolExecutor(1, "medium bodies", sys.setswitchinterval, (SWITCH_SECONDS,))
_large = ThreadPoolExecutor(1, "large bodies", sys.setswitchinterval, (SWITCH_SECONDS,))


async def off_loop[*Ts, T](size: int, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """`work(*arguments)`, whose time grows with `size`. It must touch neither the loop nor the store."""
    if size <= SMALL_BYTES:
        return work(*arguments)
    # The future and the thread outlast the job a little, so neither may be left holding a body.
    job, results = [lambda: work(*arguments)], list[T]()
    thread = _large if size > LARGE_BYTES else _medium
    await asyncio.get_running_loop().run_in_executor(thread, lambda: results.append(job.pop()()))
    return results.pop()


class GilYield:
    """For a loop of short calls to hashlib or RE2, which let go of the GIL and take it back at once.

    Each such release restarts a waiting thread's timer, and is over before that thread has woken. So it
    would never get the GIL, unless the loop really pauses.
    """

    def __init__(self) -> None:
        self._last = time.monotonic()

    def if_due(self) -> None:
        if time.monotonic() - self._last > 2 * SWITCH_SECONDS:
            time.sleep(_WAKE_SECONDS)
            self._last = time.monotonic()
