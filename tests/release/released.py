"""The last release, run from its own source with the libraries that are installed now."""

import subprocess
import sys

from tests.harness import PATIENCE, clean_environment

PYTHON = (sys.executable, "-P")  # or the working directory, which may be the checkout, would come first


class Released:
    def __init__(self, source):
        self.source = source
        self._variables = {"PYTHONPATH": str(source)}
        found = self.python("-c", "import npamp_guard; print(npamp_guard.__file__)")
        assert found.startswith(str(source))

    def python(self, *arguments, cwd=None):
        """Its output."""
        env = clean_environment(**self._variables)
        return subprocess.check_output([*PYTHON, *arguments], env=env, cwd=cwd, text=True, timeout=PATIENCE)

    def cli(self, *arguments, cwd=None):
        return self.python("-m", "npamp_guard", *arguments, cwd=cwd)

    def start(self, guard, config=None):
        """The guard's next `start` or `restart` is an upgrade."""
        current = guard.command
        guard.command = ["env", f"PYTHONPATH={self.source}", *PYTHON, *current[1:]]
        try:
            return guard.start(config)
        finally:
            guard.command = current


def missing_from(new, old, where=""):
    """What the old JSON has that the new lacks or says otherwise. The new may have more."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [gap for key in old for gap in missing_from(new.get(key, ...), old[key], f"{where}/{key}")]
    return [] if new == old else [f"{where}: {old!r} is now {'gone' if new is ... else repr(new)}"]
