"""What several commands share: the `-c` option, and where things are when it is not given."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from npamp_guard.settings.model import Settings

ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", "-c", metavar="FILE", help="The configuration file.", show_default=False),
]


def repeated_options(policy: Path | None, config: Path | None) -> str:
    """For a command that is suggested, so that it means the same files as this one."""
    given = {"--policy": policy, "-c": config}
    return "".join(f" {flag} {shlex.quote(str(path))}" for flag, path in given.items() if path)


def settings_or_defaults(config: Path | None) -> "Settings":
    """For commands that read what a guard stored. With no file, that is where `run` keeps it."""
    from npamp_guard.settings.load import load_settings  # not above: `stdio` under `run` needs neither
    from npamp_guard.settings.model import Settings

    return load_settings(config) if config else Settings(policy=Path("WARD.md"))
