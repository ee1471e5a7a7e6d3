"""Following the policy file. A large policy takes seconds to compile, so that is done off the loop."""

import asyncio
import logging

from npamp_guard.core.offload import in_background
from npamp_guard.core.streams import start_now
from npamp_guard.evidence import Evidence
from npamp_guard.policy import PolicyFile

log = logging.getLogger(__name__)


class PolicyReload:
    def __init__(self, policies: PolicyFile, evidence: Evidence) -> None:
        self._policies = policies
        self._evidence = evidence
        self._looks_due = 0
        self._task: asyncio.Task[None] | None = None

    def start(self, *, at_once: bool = False) -> None:
        """An edit counts once it is seen twice. `at_once` takes both looks now."""
        if at_once:
            self._looks_due = 2
        if self._task is None or self._task.done():
            self._looks_due = max(self._looks_due, 1)
            self._task = start_now(self._look())

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _look(self) -> None:
        try:
            while self._looks_due:
                self._looks_due -= 1
                if self._policies.is_edited() and await in_background(self._policies.take_edit):
                    self._evidence.note("policy_reloaded", policy=self._policies.current.digest)
                    log.info("Reloaded the policy %s", self._policies.path)
        except Exception:
            log.exception("The policy could not be reloaded; this will be tried again")
