import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def public_data():
    """Public vectors, cases and recordings, which are kept outside the project."""
    folder = os.environ.get("NPAMP_GUARD_TEST_DATA")
    if not folder:
        pytest.skip("NPAMP_GUARD_TEST_DATA does not name the folder of public test data")
    return Path(folder)
