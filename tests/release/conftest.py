import pytest

from tests.harness.guards import ROOT
from tests.release.released import Released

SOURCE = ROOT / "build" / "released"


@pytest.fixture(scope="session")
def released():
    if not (SOURCE / "has-source").exists():
        pytest.skip("the released source is not unpacked; `make released` does that")
    return Released(SOURCE)
