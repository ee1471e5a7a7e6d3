import pytest

from tests.harness import DEFAULT
from tests.harness.guards import ROOT


@pytest.mark.parametrize("side", ["ingress", "egress"])
def test_a_deployed_configuration_is_valid_once_it_has_keys(lab, side):
    key = lab.cli("keygen", "identity.pem").stdout.split()[-1]
    (lab.folder / "WARD.md").write_text(DEFAULT)
    text = (ROOT / "deploy" / f"{side}.yaml").read_text().replace("/run/secrets/guard/", "")
    (lab.folder / "guard.yaml").write_text(text.replace("INGRESS_KEY", key).replace("EGRESS_KEY", key))
    assert lab.cli("check", "--strict", "-c", "guard.yaml").returncode == 0
