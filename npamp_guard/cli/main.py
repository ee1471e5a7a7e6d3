"""The `npamp-guard` command. Each subcommand's module is imported only when it is asked for."""

import importlib
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from npamp_guard.core.errors import InputError

# Each module has `command`: a function, or a Typer group.
COMMANDS = (
    *("run", "serve", "stdio", "init", "keygen", "demo"),
    *("check", "status", "test", "learn", "replay"),
    *("tools", "approvals", "audit", "trace", "ping"),
)
EXIT_BAD_INPUT = 2


def _print_version(asked: bool) -> None:
    if asked:
        print(f"npamp-guard {version('npamp-guard')}")
        raise typer.Exit


def _about(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Put an unmodified agent app behind a WARD.md policy."""


def main() -> None:
    app = typer.Typer(
        callback=_about, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    for name in [word for word in sys.argv[1:2] if word in COMMANDS] or COMMANDS:
        module = importlib.import_module(f"npamp_guard.cli.{name}")
        if isinstance(module.command, typer.Typer):
            app.add_typer(module.command, name=name)
        else:
            app.command(name, context_settings=getattr(module, "CONTEXT", None))(module.command)
    try:
        app(prog_name="npamp-guard")
    except (InputError, OSError) as error:
        print(f"npamp-guard: {error}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
