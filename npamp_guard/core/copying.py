"""msgspec's `replace`, under the signature whose field names and types mypy checks."""

from typing import TYPE_CHECKING

__all__ = ["replace"]

if TYPE_CHECKING:
    from dataclasses import replace
else:
    from msgspec.structs import replace
