"""Text from traffic, made fit for a terminal or a log line."""

import json
import re
import unicodedata
from collections.abc import Callable

_UNSEEN_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Co", "Cn", "Zl", "Zp"})
# Letters and marks that draw nothing: Unicode's Default_Ignorable_Code_Point, and the blank Braille cell.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def _spelt_out(text: str, spell: Callable[[str], str]) -> str:
    if text.isprintable() and (text.isascii() or not _BLANK.search(text)):
        return text
    return "".join(
        spell(char)[1:-1] if unicodedata.category(char) in _UNSEEN_CATEGORIES or _BLANK.match(char) else char
        for char in text
    )


def printable(text: str, limit: int = 200) -> str:
    """At most `limit` characters of `text`, with invisible and direction characters spelt out."""
    return _spelt_out(text if len(text) <= limit else text[: limit - 1] + "…", ascii)


def printable_json(value: object, limit: int) -> tuple[str, int]:
    """Indented JSON in which only those characters are escaped; and how many characters `limit` cut off."""
    text = json.dumps(value, indent=2, ensure_ascii=False)
    shown = "\n".join(_spelt_out(line, json.dumps) for line in text[:limit].split("\n"))
    return shown[:limit], max(0, len(text) - limit) + max(0, len(shown) - limit)


def size_text(limit: int) -> str:
    return f"{limit >> 20} MiB ({limit} bytes)" if limit % (1 << 20) == 0 else f"{limit} bytes"
