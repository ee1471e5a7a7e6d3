"""The store as one SQLite file, which several processes may share.

Statements run on the event loop: with a write-ahead log they take microseconds, less than a hop to
a thread would. SQLite itself never waits for a lock; we sleep and try again, so other calls go on.
"""

import asyncio
import os
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from npamp_guard.state.limits import LOCKED_SECONDS, SWEEP_SECONDS
from npamp_guard.state.store import Cell, Charge, StateUnavailable

FILE_NAME = "state.db"
SCHEMA_VERSION = 1
_SCHEMA = (
    "CREATE TABLE notes (key TEXT PRIMARY KEY, value TEXT NOT NULL, expires REAL NOT NULL) WITHOUT ROWID",
    "CREATE TABLE cells (tab TEXT, field TEXT, value TEXT NOT NULL, PRIMARY KEY (tab, field))",
    "CREATE TABLE slots (tally TEXT, slot TEXT, amount REAL NOT NULL, expires REAL NOT NULL,"
    " PRIMARY KEY (tally, slot)) WITHOUT ROWID",
    "CREATE TABLE queued (queue TEXT NOT NULL, value TEXT NOT NULL, expires REAL NOT NULL)",
    "CREATE INDEX queued_by_age ON queued (queue, expires)",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)
_RETRY_SECONDS = 0.002


class SqliteStore:
    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self._path = path
        self._db = database
        self._retrying = asyncio.Lock()
        self._swept = 0.0

    @classmethod
    async def open(cls, folder: Path) -> Self:
        path = folder / FILE_NAME
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # SQLite gives its -wal and -shm files the mode of this one. Opening and closing a file
            # that exists would drop the POSIX locks of this process's other connections to it.
            if not path.exists():
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            store = cls(path, sqlite3.connect(path, timeout=0, isolation_level=None))
        except (OSError, sqlite3.Error) as error:
            raise StateUnavailable(f"cannot open the state in {path}: {error}") from None
        try:
            await store._prepare()
        except BaseException:
            await store.close()
            raise
        return store

    async def _prepare(self) -> None:
        def has_schema() -> bool:
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > SCHEMA_VERSION:
                raise StateUnavailable(
                    f"{self._path} has format {version}, and this npamp-guard reads {SCHEMA_VERSION}:"
                    " upgrade it"
                )
            return bool(version)

        def create_schema() -> None:
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                if not has_schema():
                    for statement in _SCHEMA:
                        self._db.execute(statement)

        if not await self._run(has_schema):
            await self._run(lambda: self._db.execute("PRAGMA journal_mode = WAL").fetchall())
            await self._run(create_schema)
        await self._run(lambda: self._db.execute("PRAGMA synchronous = NORMAL"))

    async def _run[T](self, work: Callable[[], T]) -> T:
        try:
            return work()
        except sqlite3.Error as error:
            self._raise_unless_locked(error)
        deadline = time.monotonic() + LOCKED_SECONDS
        async with self._retrying:  # one waiter polls, and the others queue behind it
            while True:
                try:
                    return work()
                except sqlite3.Error as error:
                    self._raise_unless_locked(error)
                if time.monotonic() > deadline:
                    raise StateUnavailable(f"the state in {self._path} is locked by another process")
                await asyncio.sleep(_RETRY_SECONDS)

    def _raise_unless_locked(self, error: sqlite3.Error) -> None:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
            raise StateUnavailable(f"the state in {self._path} cannot be used: {error}") from None

    async def _write[T](self, work: Callable[[float], T]) -> T:
        def transaction() -> T:
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                now = time.time()
                if now - self._swept > SWEEP_SECONDS:
                    self._swept = now
                    for table in ("notes", "slots", "queued"):
                        self._db.execute(f"DELETE FROM {table} WHERE expires <= ?", (now,))
                return work(now)

        return await self._run(transaction)

    def _value(self, query: str, *parameters: object) -> str | None:
        rows = self._db.execute(query, parameters).fetchall()
        return rows[0][0] if rows else None

    def _note(self, key: str, now: float) -> str | None:
        return self._value("SELECT value FROM notes WHERE key = ? AND expires > ?", key, now)

    def _cell(self, table: str, field: str) -> str | None:
        return self._value("SELECT value FROM cells WHERE tab = ? AND field = ?", table, field)

    async def get_notes(self, keys: Sequence[str]) -> list[str | None]:
        return await self._run(lambda: [self._note(key, time.time()) for key in keys])

    async def put_note(self, key: str, value: str, ttl: float) -> None:
        await self._write(
            lambda now: self._db.execute("REPLACE INTO notes VALUES (?, ?, ?)", (key, value, now + ttl))
        )

    async def renew_note(self, key: str, default: str, ttl: float) -> str:
        def renew(now: float) -> str:
            found = self._note(key, now)
            value = default if found is None else found
            self._db.execute("REPLACE INTO notes VALUES (?, ?, ?)", (key, value, now + ttl))
            return value

        return await self._write(renew)

    async def read(self, table: str, fields: Sequence[str] | None = None) -> dict[str, str]:
        def select() -> dict[str, str]:
            if fields is None:
                return dict(self._db.execute("SELECT field, value FROM cells WHERE tab = ?", (table,)))
            return {field: value for field in fields if (value := self._cell(table, field)) is not None}

        return await self._run(select)

    async def swap(self, expected: Mapping[Cell, str | None], values: Mapping[Cell, str | None]) -> bool:
        def compare_and_write(_: float) -> bool:
            if any(self._cell(*cell) != value for cell, value in expected.items()):
                return False
            for cell, value in values.items():
                if value is None:
                    self._db.execute("DELETE FROM cells WHERE tab = ? AND field = ?", cell)
                else:
                    self._db.execute("REPLACE INTO cells VALUES (?, ?, ?)", (*cell, value))
            return True

        return await self._write(compare_and_write)

    async def charge(self, charges: Sequence[Charge]) -> int | None:
        def check_and_add(now: float) -> int | None:
            rows: list[tuple[str, str, float, float]] = []
            added: Counter[str] = Counter()
            for index, charge in enumerate(charges):
                total, held = self._db.execute(
                    "SELECT total(amount), total(amount) FILTER (WHERE slot = ?) FROM slots"
                    " WHERE tally = ? AND expires > ?",
                    (charge.slot, charge.tally, now),
                ).fetchone()
                if charge.once and held:
                    continue
                added[charge.tally] += charge.amount
                if charge.limit is not None and total + added[charge.tally] > charge.limit:
                    return index
                if charge.amount:
                    rows.append((charge.tally, charge.slot, held + charge.amount, now + charge.ttl))
            self._db.executemany("REPLACE INTO slots VALUES (?, ?, ?, ?)", rows)
            return None

        return await self._write(check_and_add)

    async def push(self, queue: str, value: str, ttl: float) -> None:
        await self._write(
            lambda now: self._db.execute("INSERT INTO queued VALUES (?, ?, ?)", (queue, value, now + ttl))
        )

    async def pop(self, *queues: str) -> str | None:
        def first(now: float) -> tuple[int, str] | None:
            oldest = (
                "SELECT rowid, value FROM queued WHERE queue = ? AND expires > ? ORDER BY expires LIMIT 1"
            )
            for queue in queues:
                for rowid, value in self._db.execute(oldest, (queue, now)).fetchall():
                    return rowid, value
            return None

        def take(now: float) -> str | None:
            if (row := first(now)) is None:
                return None
            self._db.execute("DELETE FROM queued WHERE rowid = ?", row[:1])
            return row[1]

        # Most queues are empty, and looking needs no write lock.
        return await self._write(take) if await self._run(lambda: first(time.time())) else None

    async def ping(self) -> None:
        await self.put_note("ping", "", SWEEP_SECONDS)

    async def close(self) -> None:
        self._db.close()
