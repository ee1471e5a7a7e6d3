"""What several commands share: the `-c` option, and where things are when it is not given."""

from pathlib import Path
from typing import Annotated

import typer

from npamp_guard.settings.load import load_settings
from npamp_guard.settings.model import Settings

ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", "-c", metavar="FILE", help="The configuration file.", show_default=False),
]


def settings_or_defaults(config: Path | None) -> Settings:
    """For commands that read what a guard stored. With no file, that is where `run` keeps it."""
    return load_settings(config) if config else Settings(policy=Path("WARD.md"))
