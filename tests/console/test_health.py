import logging
import signal

import httpx
import pytest

from npamp_guard.console.health import start_health
from npamp_guard.core.errors import InputError
from npamp_guard.settings.values import Address

ANY_PORT = Address("127.0.0.1", 0)


async def no_problems():
    return []


async def page():
    return b"npamp_calls_open 0\n"


async def test_the_routes_follow_readiness():
    answers = [["it is stopping"], []]

    async def problems():
        return answers.pop()

    running = start_health(ANY_PORT, problems, page)
    async with httpx.AsyncClient(base_url=running.url, trust_env=False) as client:
        replies = [await client.get("readyz") for _ in range(2)]
        assert [(reply.status_code, reply.text) for reply in replies] == [
            (200, "ready\n"),
            (503, "not ready\nit is stopping\n"),
        ]
        assert (await client.get("healthz")).status_code == 200
        assert (await client.get("metrics")).content == await page()
        await running.close()
        with pytest.raises(httpx.ConnectError):
            await client.get("healthz")


async def test_signals_and_logging_stay_the_guards():
    def ours():
        handlers = [list(logging.getLogger(name).handlers) for name in ("", "uvicorn", "uvicorn.error")]
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), handlers

    before = ours()
    running = start_health(ANY_PORT, no_problems, page)
    async with httpx.AsyncClient(trust_env=False) as client:
        await client.get(f"{running.url}healthz")
    assert ours() == before
    await running.close()


async def test_a_port_in_use_is_named():
    running = start_health(ANY_PORT, no_problems, page)
    with pytest.raises(InputError, match=f"cannot listen on {running.address}"):
        start_health(running.address, no_problems, page)
    await running.close()
