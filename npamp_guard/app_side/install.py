"""Writes the folder that `run` puts on the app's PYTHONPATH."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from .run_file import VARIABLE, Run, proxied

PACKAGE = "npamp_guard_app"
_METADATA = f"{PACKAGE}-1.dist-info"
_FILES = {
    "sitecustomize.py": (
        f"from {PACKAGE} import startup\nstartup.watch_for_sdk()\nstartup.run_next_sitecustomize(__file__)\n"
    ),
    "__main__.py": f"from {PACKAGE} import relay\nrelay.main()\n",
    # `opentelemetry-instrument` puts its own sitecustomize ahead of ours, and then runs these.
    f"{_METADATA}/entry_points.txt": (
        f"[opentelemetry_pre_instrument]\n{PACKAGE} = {PACKAGE}.startup:watch_for_sdk\n"
    ),
    f"{_METADATA}/METADATA": f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: 1\n",
}


def install(run: Run, inherited: Mapping[str, str]) -> dict[str, str]:
    """Fills the folder of `run.path`, and returns the app's environment."""
    folder = Path(run.path).parent
    shutil.copytree(Path(__file__).parent, folder / PACKAGE)
    (folder / _METADATA).mkdir()
    for name, text in _FILES.items():
        (folder / name).write_text(text)
    Path(run.path).write_text(json.dumps(run._asdict()))
    search_path = os.pathsep.join(filter(None, (str(folder), inherited.get("PYTHONPATH"))))
    return proxied(inherited, run.variables) | {"PYTHONPATH": search_path, VARIABLE: run.path}
