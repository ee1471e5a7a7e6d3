"""Which policy `check`, `status` and `test` mean: the one that `run` would enforce."""

import os
from pathlib import Path

from npamp_guard.policy import Found, find_policy
from npamp_guard.settings.model import Settings


def chosen_policy(explicit: Path | None, config: Path | None, settings: Settings) -> Found:
    if explicit is None and config is not None:
        return Found(settings.policy, f"`policy` in {config} names it")
    return find_policy(explicit, Path.cwd(), os.environ)
