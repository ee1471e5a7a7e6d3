"""Giving freed memory back to the system, and keeping the garbage collector from stalling the loop."""

import asyncio
import ctypes
import gc

OWN_MAPPING_BYTES = 2 << 20  # a block of this size is mapped by itself, and so returned when it is freed
RECLAIM_BYTES = 8 << 20  # freed since the last time, before it is worth looking for more to return
QUIET_SECONDS = 3.0
DEFERRING_BYTES = 32 << 20  # of parsed forms

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # <malloc.h>
_USUAL_FULL_THRESHOLD, _DEFERRED_FULL_THRESHOLD = 10, 1000  # collections of the middle generation

_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")


def tune_allocator() -> None:
    """Left alone, glibc learns to keep freed blocks of up to 32 MiB, in a heap for each thread."""
    if _IS_GLIBC:
        _libc.mallopt(_M_MMAP_THRESHOLD, OWN_MAPPING_BYTES)
        _libc.mallopt(_M_TRIM_THRESHOLD, RECLAIM_BYTES)
        _libc.mallopt(_M_ARENA_MAX, 1)


def defer_full_collections(parsed_bytes: int) -> None:
    """A full collection walks every value of every parsed body, and holds the GIL while it does."""
    young, middle, _ = gc.get_threshold()
    full = _DEFERRED_FULL_THRESHOLD if parsed_bytes > DEFERRING_BYTES else _USUAL_FULL_THRESHOLD
    gc.set_threshold(young, middle, full)


class Reclaimer:
    """Once a burst of large calls is over, returns what they left in the heap."""

    def __init__(self) -> None:
        self._freed = 0
        self._timer: asyncio.TimerHandle | None = None

    def freed(self, size: int) -> None:
        self._freed += size
        if self._freed >= RECLAIM_BYTES and self._timer is None:
            self._look_again()

    def _look_again(self) -> None:
        self._freed = 0
        self._timer = asyncio.get_running_loop().call_later(QUIET_SECONDS, self._reclaim_if_quiet)

    def _reclaim_if_quiet(self) -> None:
        if self._freed >= RECLAIM_BYTES:
            return self._look_again()
        self._timer = None
        if gc.get_threshold()[2] != _DEFERRED_FULL_THRESHOLD:
            gc.collect()
        if _IS_GLIBC:
            _libc.malloc_trim(0)
        return None
