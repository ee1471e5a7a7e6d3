"""What the guard saw and decided: the audit log, spans and metrics."""

from npamp_guard.core.calls import Outcome
from npamp_guard.evidence.chain import Record
from npamp_guard.evidence.context import TraceParent
from npamp_guard.evidence.recorder import CallRecorder, Evidence
from npamp_guard.evidence.writer import AuditUnwritable

__all__ = ["AuditUnwritable", "CallRecorder", "Evidence", "Outcome", "Record", "TraceParent"]
