"""mitmproxy imports all its addons, and two bring Flask and an LDAP client: a sixth of a guard's start.

With this finder, the standard `LazyLoader` runs those two modules only if something uses them.
"""

from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import LazyLoader
from types import ModuleType

_NAMES = ("mitmproxy.addons.onboarding", "mitmproxy.addons.proxyauth")


class LazyFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _NAMES else None
        if spec is not None and spec.loader is not None:
            spec.loader = LazyLoader(spec.loader)
        return spec
