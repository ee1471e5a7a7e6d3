"""The demo's scripted model. It obeys the prompt (see prompts.py), unless replies are queued."""

from npamp_guard.demo.model import Reply, ScriptedModel
from tests.harness.hosts import Host
from tests.harness.prompts import calls_due

__all__ = ["ModelHost", "Reply"]


class ModelHost(Host):
    def __init__(self):
        self.turns = []  # what it was told each time: `.prompt`, `.results`
        self._queued = []
        super().__init__(ScriptedModel(self._reply).app)
        self.url = f"{self.origin}/v1"  # any other prefix works too, such as Azure's

    def queue(self, *replies):
        self._queued += replies

    def _reply(self, turn):
        self.turns.append(turn)
        if self._queued:
            return self._queued.pop(0)
        if not turn.prompt.startswith("CALL "):
            return Reply(f"ECHO: {turn.prompt}")
        if calls := calls_due(turn.prompt, len(turn.results)):
            return Reply(calls=calls)
        return Reply("SAW: " + " | ".join(turn.results))
