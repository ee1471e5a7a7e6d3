"""Make arguments and results fit to be recorded or shown."""

import re
import unicodedata
from functools import cache
from typing import Any
from urllib.parse import unquote_plus

from npamp_guard.policy.detectors import DETECTORS, Scanner, Search, replaced
from npamp_guard.policy.footprint import Unreadable
from npamp_guard.text import printable

MASK = "[MASKED]"

_SECRET_NAME = (
    r"passw(?:or)?d|pwd|passphrase|secret|token|credentials?|authorization|cookie|signature"
    r"|(?:api|access|secret|private|subscription)[_-]?key"
)
_SECRET_KEY = re.compile(rf"(?:{_SECRET_NAME})\Z|password|secret", re.I)
_SECRET_SETTING = re.compile(
    rf"""((?:{_SECRET_NAME})(?:=|\\?["']: ?\\?["'])["']?|--password |[?&](?:key|sig|code)=)[^\s&"'\\]+""",
    re.I,
)
_INVISIBLE = dict.fromkeys((0xAD, *range(0x200B, 0x2010), 0x2060, 0xFEFF)) | dict.fromkeys(
    range(0x2010, 0x2014), "-"
)


@cache
def _scanner() -> Scanner:
    return Scanner(DETECTORS)


def undisguised(text: str) -> str:
    decoded = unquote_plus(text) if " " not in text else unquote_plus(text.replace("+", "%2B"))
    return unicodedata.normalize("NFKC", decoded).translate(_INVISIBLE)


def mask_secrets(value: Any) -> Any:
    """A copy of JSON or text, without what a detector finds or a key such as `password` holds."""
    if isinstance(value, dict):
        return {mask_secrets(key): _masked_member(str(key), member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [mask_secrets(item) for item in value]
    if isinstance(value, str):
        return _masked_text(value)
    if isinstance(value, int) and value > 10**13 and _masked_text(str(value)) != str(value):
        return MASK
    return value


def _masked_member(key: str, value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if _SECRET_KEY.search(key):
        return MASK
    masked = mask_secrets(value)
    if isinstance(masked, str | int) and len(labelled := f"{key}: {masked}") < 100:  # {"ssn": "123456789"}
        return masked if _masked_text(labelled).endswith(f": {masked}") else MASK
    return masked


def _masked_text(text: str) -> str:
    if suspects := _scanner().suspects(text):
        search, data = Search(), text.encode("utf-8", "surrogatepass")
        try:
            text = replaced(data, search.findings(data, suspects), lambda _: MASK)
            if None in suspects:
                plain = undisguised(text)
                data = plain.encode("utf-8", "surrogatepass")
                if hidden := list(search.findings(data, _scanner().suspects(plain))):
                    text = replaced(data, hidden, lambda _: MASK)
        except Unreadable:
            return MASK
    return _SECRET_SETTING.sub(rf"\1{MASK}", text) if "=" in text or ":" in text or "--" in text else text


def shown(text: str) -> str:
    """A name or a path from a call, as a verdict may quote it."""
    return f"`{printable(_masked_text(text[:4096]), 160)}`"
