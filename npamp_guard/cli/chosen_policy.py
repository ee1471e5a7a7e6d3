"""Which policy `check`, `status` and `test` mean: the one that `run` would enforce."""

import os
import sys
from pathlib import Path

from npamp_guard.core.errors import InputError
from npamp_guard.policy import Found, Policy, PolicyError, find_policy, load_policy
from npamp_guard.settings.model import Settings


def chosen_policy(explicit: Path | None, config: Path | None, settings: Settings) -> Found:
    if explicit is None and config is not None:
        return Found(settings.policy, f"`policy` in {config} names it")
    return find_policy(explicit, Path.cwd(), os.environ)


def policy_in_force(explicit: Path | None, config: Path | None, settings: Settings) -> Policy | None:
    """For a command that can do without one: None if there is none, or if the one found is broken."""
    try:
        path = chosen_policy(explicit, config, settings).path
        return load_policy(path, home=settings.home, cwd=settings.cwd, dry_run=True)
    except InputError as error:
        if explicit:
            raise
        if isinstance(error, PolicyError):
            print(f"npamp-guard: the policy in force is left out: {error}", file=sys.stderr)
        return None
