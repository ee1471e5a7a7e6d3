import importlib
import pkgutil
import re

from npamp_guard.core import lazy_re


def test_it_matches_as_a_compiled_pattern_does_with_its_flags():
    pattern = lazy_re.compile(r"a(.)", re.I | re.DOTALL)
    assert [pattern.findall("A\n ab") for _ in range(2)] == [["\n", "b"]] * 2


def test_every_pattern_compiles():
    """Or a mistake in one would show only when a call needed it."""
    found = []
    for package in ("policy", "protocols", "provenance", "formats"):
        root = importlib.import_module(f"npamp_guard.{package}")
        for module in pkgutil.walk_packages(root.__path__, f"{root.__name__}."):
            values = vars(importlib.import_module(module.name)).values()
            found += [value.groups for value in values if isinstance(value, lazy_re._Pattern)]
    assert len(found) > 100
