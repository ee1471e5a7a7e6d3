import asyncio
import contextlib
import sqlite3
import stat

import pytest

from npamp_guard.state import Charge, StateUnavailable, open_store, sqlite
from tests.state.stores import settings_with


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def outsider(store, state):
    with contextlib.closing(sqlite3.connect(state / "state.db", isolation_level=None)) as database:
        yield database


async def test_files_are_private(store, state):
    await store.ping()
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (state, *state.iterdir())}
    assert modes == {"state": 0o700, "state.db": 0o600, "state.db-wal": 0o600, "state.db-shm": 0o600}


async def test_a_newer_format_is_refused_and_left_alone(outsider, state):
    outsider.execute("PRAGMA user_version = 2")
    with pytest.raises(StateUnavailable, match=r"has format 2.*upgrade"):
        await open_store(settings_with(state))
    assert outsider.execute("PRAGMA user_version").fetchone() == (2,)


async def test_a_file_that_is_no_database_is_named_and_left_alone(state):
    state.mkdir()
    (state / "state.db").write_text("a list of things to do\n" * 50)
    with pytest.raises(StateUnavailable, match=r"state\.db cannot be used"):
        await open_store(settings_with(state))
    assert (state / "state.db").read_text() == "a list of things to do\n" * 50


async def test_a_file_where_the_folder_should_be(state):
    state.touch()
    with pytest.raises(StateUnavailable, match="cannot open the state"):
        await open_store(settings_with(state))


async def test_a_write_waits_for_a_lock_while_the_loop_and_reads_go_on(store, outsider):
    outsider.execute("BEGIN IMMEDIATE")
    write = asyncio.create_task(store.put_note("note", "late", 60))
    await asyncio.sleep(0.01)
    assert await store.get_notes(["note"]) == [None] and not write.done()
    outsider.execute("ROLLBACK")
    await write
    assert await store.get_notes(["note"]) == ["late"]


async def test_a_lock_that_is_never_released_fails_every_waiter(store, outsider, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCKED_SECONDS", 0.1)
    outsider.execute("BEGIN IMMEDIATE")
    results = await asyncio.gather(*(store.ping() for _ in range(500)), return_exceptions=True)
    assert all(isinstance(result, StateUnavailable) and "locked" in str(result) for result in results)


async def test_a_full_database_refuses_the_whole_write_and_recovers(store):
    store._db.execute("PRAGMA max_page_count = 20")
    with pytest.raises(StateUnavailable, match="full"):
        await store.swap({}, {("t", "small"): "x", ("t", "large"): "x" * 1_000_000})
    assert await store.read("t") == {}
    store._db.execute("PRAGMA max_page_count = 100000")
    assert await store.swap({}, {("t", "large"): "x" * 1_000_000})


async def test_expired_rows_are_removed(store, outsider, monkeypatch):
    await store.put_note("note", "x", 0.01)
    await store.push("queue", "x", 0.01)
    await store.charge([Charge("tally", 1, None, 0.01)])
    await asyncio.sleep(0.05)
    monkeypatch.setattr(sqlite, "SWEEP_SECONDS", 0)
    await store.swap({}, {})
    left = "SELECT 1 FROM notes UNION ALL SELECT 1 FROM queued UNION ALL SELECT 1 FROM slots"
    assert outsider.execute(left).fetchall() == []
