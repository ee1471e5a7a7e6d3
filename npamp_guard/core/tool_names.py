"""How MAF respells an MCP tool's name when it offers the tool to a model.

It turns each character that model APIs reject into `-`. With a `tool_name_prefix`, it also drops the name's
leading punctuation, and puts the prefix and `_` in front.
"""

import re
from collections.abc import Iterator

_PUNCTUATION = "_.-"
MAX_PREFIX_WORDS = 8


def _normalised(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "-", name)


def stem_of(listed: str) -> str:
    """What every respelling of a server's name for a tool ends in."""
    return _normalised(listed).lstrip(_PUNCTUATION)


def possible_stems(offered: str) -> Iterator[str]:
    """The stems of the names that MAF could have respelt as this one, the longest first."""
    words = _normalised(offered).split("_", MAX_PREFIX_WORDS)
    endings = ("_".join(words[start:]).lstrip(_PUNCTUATION) for start in range(len(words)))
    return filter(None, dict.fromkeys(endings))
