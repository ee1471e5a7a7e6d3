import logging
import signal

import httpx
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from npamp_guard.console import start_health
from npamp_guard.core.errors import InputError
from npamp_guard.evidence import Evidence
from npamp_guard.policy import mask_secrets
from npamp_guard.settings.values import Address
from npamp_guard.state import StateUnavailable
from tests.state.stores import settings_with

ANY_PORT = Address("127.0.0.1", 0)


@pytest.fixture
def evidence(tmp_path):
    evidence = Evidence(settings_with(tmp_path), Ed25519PrivateKey.generate(), mask_secrets)
    yield evidence
    evidence.close()


async def always():
    return True


async def test_the_routes_follow_readiness(evidence):
    answers = [True, False]

    async def ready():
        if not answers:
            raise StateUnavailable("down")
        return answers.pop(0)

    running = await start_health(ANY_PORT, evidence, ready)
    async with httpx.AsyncClient(base_url=running.url, trust_env=False) as client:
        assert [(await client.get("readyz")).status_code for _ in range(3)] == [200, 503, 503]
        assert (await client.get("healthz")).status_code == 200
        assert "npamp_audit_writable 1" in (await client.get("metrics")).text
        await running.close()
        with pytest.raises(httpx.ConnectError):
            await client.get("healthz")


async def test_signals_and_logging_stay_the_guards(evidence):
    def ours():
        handlers = [list(logging.getLogger(name).handlers) for name in ("", "uvicorn", "uvicorn.error")]
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), handlers

    before = ours()
    running = await start_health(ANY_PORT, evidence, always)
    async with httpx.AsyncClient(trust_env=False) as client:
        await client.get(f"{running.url}healthz")
    assert ours() == before
    await running.close()


async def test_a_port_in_use_is_named(evidence):
    running = await start_health(ANY_PORT, evidence, always)
    with pytest.raises(InputError, match=f"cannot listen on {running.address}"):
        await start_health(running.address, evidence, always)
    await running.close()
