"""Read an audit log, with its rotated files and its workers' logs, a line at a time."""

import codecs
import heapq
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from operator import itemgetter
from pathlib import Path
from types import TracebackType
from typing import BinaryIO, NamedTuple, Self

from npamp_guard.core.errors import InputError
from npamp_guard.evidence import chain, limits
from npamp_guard.evidence.chain import Record
from npamp_guard.evidence.shapes import well_formed

_PROGRESS_BYTES = 1 << 20
_POLL_SECONDS = 0.2

type Progress = Callable[[int], None]  # told of each further number of bytes read


class Line(NamedTuple):
    path: Path
    number: int
    text: bytes  # without its ending
    ended: bool

    def __str__(self) -> str:
        return f"{self.path}:{self.number}"


def chains_at(path: Path) -> list[Path]:
    """The newest file of each chain that a guard keeps for this `audit` setting."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name the log in it, such as audit.jsonl")
    path = Path(os.path.realpath(path)) if path.is_symlink() else path
    worker = re.compile(re.escape(chain.worker_log(path, "\0").name).replace("\0", "[0-9]+"))
    workers = sorted(found for found in path.parent.glob("*.worker-*") if worker.fullmatch(found.name))
    return [path, *workers] if path.exists() or not workers else workers


class ChainReader:
    """One chain. The newest file is held open from the start, so a rotation meanwhile does no harm."""

    def __init__(self, path: Path, progress: Progress | None = None) -> None:
        self.path = path
        self.progress = progress
        self._newest = _open(path)
        self._number = 0
        self._older: list[Path] = []
        name = _continued(self._newest)
        while name and (older := path.parent / name).is_file() and older not in self._older:
            self._older.append(older)
            with _open(older) as file:
                name = _continued(file)
        self.size = os.fstat(self._newest.fileno()).st_size + sum(each.stat().st_size for each in self._older)

    def close(self) -> None:
        self._newest.close()

    def lines(self) -> Iterator[Line]:
        for path in reversed(self._older):
            with _open(path) as file:
                yield from self._lines_of(file, path, 0)
        self._newest.seek(0)
        yield from self._lines_of(self._newest, self.path, 0)

    def new_lines(self) -> Iterator[Line]:
        """The whole lines written since the last read, across any rotations."""
        try:
            now = self.path.stat()
        except FileNotFoundError:
            now = None
        if os.fstat(self._newest.fileno()).st_size < self._newest.tell():
            self._number = self._newest.seek(0)
        yield from self._lines_of(self._newest, self.path, self._number)
        held = os.fstat(self._newest.fileno())
        if now is None or os.path.samestat(now, held):
            return
        self.close()
        fresh = ChainReader(self.path)
        self._newest, self._older = fresh._newest, []
        for older in fresh._older:
            if os.path.samestat(older.stat(), held):
                break
            self._older.append(older)
        yield from self.lines()

    def _lines_of(self, file: BinaryIO, path: Path, number: int) -> Iterator[Line]:
        unreported = 0
        while raw := file.readline(limits.LINE_BYTES):
            unreported += len(raw)
            if unreported >= _PROGRESS_BYTES and self.progress is not None:
                self.progress(unreported)
                unreported = 0
            text = (raw if number else raw.removeprefix(codecs.BOM_UTF8)).rstrip(b"\r\n")
            if not raw.endswith(b"\n") and len(raw) < limits.LINE_BYTES:
                file.seek(-len(raw), os.SEEK_CUR)  # Perhaps it is still being written.
                yield Line(path, number + 1, text, ended=False)
                break
            number += 1
            if text and not text.isspace():
                yield Line(path, number, text, ended=True)
        self._number = number


class LogReader:
    """The records at one `audit` path, in order of time. It checks their shape; `verify` checks the chain."""

    def __init__(self, path: Path) -> None:
        self.chains = [ChainReader(each) for each in chains_at(path)]
        self.size = sum(each.size for each in self.chains)
        self.readable = False
        self.unreadable = 0
        self.first_unreadable = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        for each in self.chains:
            each.close()

    def report_to(self, progress: Progress | None) -> None:
        for each in self.chains:
            each.progress = progress

    def records(self) -> Iterator[Record]:
        self.unreadable = 0
        return self._merged([each.lines() for each in self.chains])

    def follow(self) -> Iterator[Record]:
        """What is written after `records` has ended, for ever."""
        while True:
            time.sleep(_POLL_SECONDS)
            yield from self._merged([each.new_lines() for each in self.chains])

    def _merged(self, sources: list[Iterator[Line]]) -> Iterator[Record]:
        return heapq.merge(*map(self._parsed, sources), key=itemgetter("time"))

    def _parsed(self, lines: Iterator[Line]) -> Iterator[Record]:
        for line in lines:
            record = chain.parse(line.text)
            if record is not None and well_formed(record):
                self.readable = True
                yield record
            elif line.ended:
                chain.refuse_newer(record, line)
                self.unreadable += 1
                self.first_unreadable = self.first_unreadable or str(line)


def _open(path: Path) -> BinaryIO:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a file. Name the audit log itself, such as audit.jsonl.")
        return path.open("rb")
    except FileNotFoundError:
        raise InputError(f"there is no audit log at {path}. Name one, or a config with -c.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _continued(file: BinaryIO) -> str | None:
    """The name of the file before this one, which is always in the same folder."""
    first = chain.parse(file.readline(limits.LINE_BYTES).removeprefix(codecs.BOM_UTF8))
    name = first.get("continues") if first else None
    plain = isinstance(name, str) and name.isprintable() and "/" not in name and len(name.encode()) < 256
    return name if plain else None
