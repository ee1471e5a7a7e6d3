"""Durable agents, as Azure Functions host them. The polling that follows a 202 is ordinary HTTP."""

import re
from dataclasses import replace
from typing import Any

from npamp_guard.calls import Basis, Call, Effect, Protocol
from npamp_guard.messages import Request
from npamp_guard.surfaces.http import HttpVoice, routed_path
from npamp_guard.surfaces.reading import Reading

_RUN = re.compile(r"/api/agents/([^/]+)/run$")


def recognise(request: Request, document: Any, plain: Call) -> Reading | None:
    found = _RUN.search(routed_path(request))
    if found is None or plain.effect is Effect.READ_ONLY:
        return None
    call = replace(
        plain,
        protocol=Protocol.DURABLE,
        method="run",
        effect=max(plain.effect, Effect.NON_IDEMPOTENT_WRITE),
        basis=Basis.INVOCATION,
        arguments=document,
        callee=found[1],
    )
    return Reading(Protocol.DURABLE, (call,), HttpVoice(), document)
