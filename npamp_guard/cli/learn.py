import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import typer

from npamp_guard.cli.log_input import LogArgument, counted, reading
from npamp_guard.cli.options import ConfigOption, settings_or_defaults
from npamp_guard.core.errors import InputError
from npamp_guard.policy import Policy
from npamp_guard.policy.source import anchors_for
from npamp_guard.rollout.draft import draft
from npamp_guard.rollout.habits import Habits
from npamp_guard.rollout.history import past_calls


def command(
    log: LogArgument = None,
    config: ConfigOption = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write it here, if nothing is.")
    ] = None,
    agent: Annotated[str, typer.Option(metavar="PATTERN", help="Learn from these agents only.")] = "*",
) -> None:
    """Print a WARD.md that allows the calls in an audit log, and nothing else."""
    settings = settings_or_defaults(config)
    path = log or settings.audit_path
    habits = Habits(anchors_for(settings.home, settings.cwd))
    with reading(path, "Learning") as (reader, _):
        for past in past_calls(reader.records()):
            if fnmatchcase(past.call.agent, agent):
                habits.add(past)
    if not habits.kinds:
        raise InputError(f"{path} holds no call to learn from. Run the app with `npamp-guard run --observe`")
    text = draft(habits)
    Policy(text, "the learnt policy", habits.anchors)  # never hand out one that does not load
    if output is None:
        sys.stdout.write(text)
        return
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{output} exists, and is kept. Name another file") from None
    print(f"Wrote {output} from {counted(habits.kinds.total(), 'call')}. Read it before you enforce it.")
