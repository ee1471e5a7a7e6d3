"""Runs as each Python process of the app starts, whatever its version, so it does as little as it can."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

SDK_MODULE = "mcp.client.stdio"


class _SdkWatcher:
    """An import hook. The module is changed as it loads, before anything can take a name from it."""

    def find_spec(self, name: str, path: "list[str] | None", target: object = None) -> "ModuleSpec | None":
        spec = PathFinder.find_spec(name, path) if name == SDK_MODULE else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            try:
                import_module(".sdk", __package__).wrap_servers(module)
            except Exception as error:
                print(f"npamp-guard: warning: stdio MCP servers are NOT guarded: {error}", file=sys.stderr)

        spec.loader.exec_module = execute_and_wrap  # type: ignore[method-assign]
        return spec


def watch_for_sdk() -> None:
    if not any(isinstance(finder, _SdkWatcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _SdkWatcher())  # type: ignore[arg-type]


def run_next_sitecustomize(ours: str) -> None:
    """Python runs only the first that it finds, and the app may have one of its own."""
    folder = ours.rpartition("/")[0]
    later = sys.path[sys.path.index(folder) + 1 :] if folder in sys.path else []
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in later if entry != folder])
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
