import contextlib
import os

import pytest

from tests.evidence.logs import open_evidence


@pytest.fixture(autouse=True)
def no_telemetry_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def opened(tmp_path):
    """Opens evidence in the test's folder, and closes it afterwards."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(contextlib.closing(open_evidence(tmp_path, **settings)))
