"""A real Microsoft Agent Framework app in a process of its own, which only its environment sends to a guard.

The process lives on between jobs, and serves one at a time.
"""

import json
import os
import select
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.harness import processes
from tests.harness.guards import ROOT
from tests.harness.waiting import PATIENCE

APP = Path(__file__).with_name("maf_app.py")
MAF_MODULES = (
    *("agent_framework._agents", "agent_framework._mcp", "agent_framework_openai"),
    *("openai.resources.chat.completions.completions", "openai.resources.responses.responses"),
    *("openai.resources.chat.chat", "mcp", "anyio._backends._asyncio", "httpcore", "httpcore2", "tenacity"),
)


class AppError(Exception):
    """The job raised. The text is its traceback."""


@dataclass
class AgentRun:
    text: str
    updates: list[str]  # the text of each, when streamed; on Responses the last may repeat the whole
    ran: list[list]  # [name, argument] of each local tool that ran


def python_for(version):
    """The interpreter that has the `current` MAF, or the `old` one: 1.12.1 with mcp 1.28.1."""
    if version == "current":
        return sys.executable
    python = Path(os.environ.get("NPAMP_GUARD_TEST_OLD_MAF", ROOT / ".venv-old"), "bin", "python")
    if not python.exists():
        pytest.skip("there is no environment with MAF 1.12.1; `make old-maf` makes one")
    return str(python)


class MafApp:
    def __init__(self, version, environment, log_path, fresh=False):
        self._command = [python_for(version), "-P", APP]
        self._environment = environment
        self._log_path = log_path
        self._fresh = fresh
        self._start()

    def _start(self):
        (stdin, self._jobs), (self._answers, stdout) = processes.pipe(), processes.pipe()
        with self._log_path.open("ab") as log, stdin, stdout:
            self._process = processes.start(
                self._command,
                env=self._environment,
                stdin=stdin,
                stdout=stdout,
                stderr=log,
                preload=MAF_MODULES,
                fresh=self._fresh,
            )

    def agent(self, prompt, model_url, **options):
        """One run of an agent with the local tools ShellExec(command), FileWrite(path) and FileRead(path).

        Options: `api` ("chat" or "responses"), `stream`, and `mcp` (an http or ws URL, or a stdio command).
        """
        return AgentRun(**self.call(APP, "agent", prompt=prompt, model_url=model_url, **options))

    def call_tools(self, mcp, *calls):
        """With no model: what each (tool, arguments) gives, or `raised: ` and why, in one session."""
        return self.call(APP, "call_tools", mcp=mcp, calls=calls)

    def call(self, file, function, /, **arguments):
        """What an async function of a file returns when the app runs it. Both ways it is JSON."""
        job = {"file": str(file), "function": function, "arguments": arguments}
        self._jobs.write(json.dumps(job).encode() + b"\n")
        self._jobs.flush()
        answered = select.select([self._answers], [], [], 2 * PATIENCE)[0]
        if not (line := answered and self._answers.readline()):
            self.close()
            self._start()
            pytest.fail(f"the app hung or died:\n{self._log_path.read_text()[-4000:]}")
        answer = json.loads(line)
        if "error" in answer:
            raise AppError(answer["error"])
        return answer["value"]

    def close(self):
        with self._jobs, self._answers:
            self._process.kill()
            self._process.wait()
