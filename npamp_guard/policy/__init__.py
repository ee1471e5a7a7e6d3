"""Parse WARD.md, and decide on a call. docs/policy.md is the reference."""

from npamp_guard.policy.allowances import (
    ActionKind,
    BehavioralLimits,
    IncidentAction,
    IncidentPlan,
    OnExceeded,
    RateLimit,
    SpendingLimit,
    ToolBudget,
    Window,
    amount_usd,
)

__all__ = [
    "ActionKind",
    "BehavioralLimits",
    "IncidentAction",
    "IncidentPlan",
    "OnExceeded",
    "RateLimit",
    "SpendingLimit",
    "ToolBudget",
    "Window",
    "amount_usd",
]
