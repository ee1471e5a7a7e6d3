"""Logs of whole runs."""

import contextlib
import time

from npamp_guard.core.calls import Side
from npamp_guard.evidence import Outcome
from tests.evidence.logs import ALLOW, open_evidence, record_call, tool_call


def write_busy_run(folder, calls=2500):
    """Its first call is the slowest, and its last fails."""
    with contextlib.closing(open_evidence(folder, run_id="busy")) as evidence:
        slowest = evidence.begin(tool_call("slowest"), Side.INGRESS, session="busy", parent=None)
        slowest.decided(ALLOW, "digest")
        for _ in range(calls):
            record_call(evidence)
        time.sleep(0.01)
        slowest.finish(Outcome.OK)
        record_call(evidence, tool_call("broken"), ALLOW, Outcome.FAILED, error="connection refused")
    return evidence.path
