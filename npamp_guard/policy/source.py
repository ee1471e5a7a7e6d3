"""Find a policy's file, load it, and follow it as it changes."""

import logging
import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from npamp_guard.core.errors import InputError
from npamp_guard.policy.globs import BadPattern
from npamp_guard.policy.limits import MAX_POLICY_BYTES
from npamp_guard.policy.paths import Anchors
from npamp_guard.policy.policy import Policy
from npamp_guard.policy.problems import Concern, Place, PolicyError

log = logging.getLogger(__name__)

PATH_VARIABLE = "WEAVE_WARD_PATH"
USUAL_PLACES = ("WARD.md", ".weave/WARD.md", ".msaf/WARD.md")


@dataclass(frozen=True, slots=True)
class Found:
    path: Path
    why: str


def find_policy(explicit: Path | None, cwd: Path, environ: Mapping[str, str]) -> Found:
    """In the order of the WARD adapter for MAF."""
    if explicit is not None:
        return Found(explicit, "it was asked for by name")
    if named := environ.get(PATH_VARIABLE):
        # The adapter would go on to the next place, and so enforce a policy that nobody meant.
        if not (cwd / named).is_file():
            raise InputError(f"${PATH_VARIABLE} names {named}, which is not a file; mend it or unset it")
        return Found(cwd / named, f"${PATH_VARIABLE} names it")
    for place in USUAL_PLACES:
        if (cwd / place).is_file():
            return Found(
                cwd / place, f"it is the first of {', '.join(USUAL_PLACES)} in the working directory"
            )
    raise InputError(
        f"no policy: ${PATH_VARIABLE} is not set, and {cwd} has none of {', '.join(USUAL_PLACES)}. "
        "Make one with `npamp-guard init`, or name one with --policy"
    )


def load_policy(
    path: Path,
    *,
    home: str | None = None,
    cwd: str | None = None,
    dry_run: bool = False,
    data: bytes | None = None,
) -> Policy:
    """`home` and `cwd` are the agent's, and by default this process's. `data` stands in for the file's."""
    return _compile(path, _read(path) if data is None else data, anchors_for(home, cwd), dry_run)


def shipped_policy(name: Literal["default", "guarded", "read-only", "strict"]) -> str:
    if name == "guarded":  # the default policy, with its `provenance` lines switched on
        text = shipped_policy("default").replace("name: Default", "name: Guarded")
        return re.sub(r"(?m)^# (?=provenance:|  unsourced_destinations:)", "", text)
    package = Path(__file__).parents[1]
    folder = (
        package / "shipped_policies"
        if (package / "shipped_policies").is_dir()
        else package.parent / "policies"
    )
    return (folder / f"{name}.WARD.md").read_text("utf-8")


class PolicyFile:
    """The last good policy in a file."""

    def __init__(self, path: Path, *, home: str | None = None, cwd: str | None = None) -> None:
        self.path = path
        self._anchors = anchors_for(home, cwd)
        self._handled: bytes | str = _read(path)  # the file's bytes, or why it cannot be read
        self._latest: bytes | str = self._handled
        self.current = _compile(path, self._handled, self._anchors)

    def refresh(self) -> bool:
        """Whether `current` changed. An edit must be seen twice, so that half a saved file is never taken."""
        previous = self._latest
        try:
            self._latest = _read(self.path)
        except InputError as error:
            self._latest = str(error)
        if self._latest == self._handled or self._latest != previous:
            return False
        try:  # any other failure, such as a lack of memory or descriptors, leaves the edit to be tried again
            if isinstance(self._latest, str):
                raise InputError(self._latest)
            self.current = _compile(self.path, self._latest, self._anchors)
        except InputError as error:
            self._handled = self._latest
            log.error("THE POLICY WAS NOT RELOADED, and the last good one stays in force: %s", error)
            return False
        self._handled = self._latest
        for notice in self.current.warnings:
            log.log(logging.INFO if notice.concern is Concern.NOTE else logging.WARNING, "%s", notice)
        return True


def anchors_for(home: str | None, cwd: str | None) -> Anchors:
    here = Anchors(Path.home().as_posix(), Path.cwd().as_posix())
    home = here.resolve(home or "~")
    return Anchors(home, Anchors(home, here.cwd).resolve(cwd or posixpath.curdir))


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_POLICY_BYTES + 1)
    except OSError as error:
        problem = f"cannot be read: {error.strerror}; `npamp-guard init` writes a policy to start from"
        raise PolicyError(Place(str(path), 1), problem) from None
    if len(data) > MAX_POLICY_BYTES:
        raise PolicyError(Place(str(path), 1), f"a policy may be at most {MAX_POLICY_BYTES} bytes long")
    return data


def _compile(path: Path, data: bytes, anchors: Anchors, dry_run: bool = False) -> Policy:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PolicyError(Place(str(path), line), "this is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise PolicyError(Place(str(path), line), "this holds a NUL, as UTF-16 does; save the file as UTF-8")
    own_paths = frozenset((os.path.abspath(path), os.path.realpath(path)))
    try:
        return Policy(text, str(path), anchors, own_paths=own_paths, dry_run=dry_run)
    except BadPattern as problem:
        raise PolicyError(Place(str(path), 1), str(problem)) from None
