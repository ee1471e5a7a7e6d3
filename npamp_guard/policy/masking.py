"""Make arguments and results fit to be recorded or shown."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from typing import Any
from urllib.parse import unquote_to_bytes

from npamp_guard.core.text import printable
from npamp_guard.policy.detectors import DETECTORS, Detector, Scanner, Search, replaced
from npamp_guard.policy.footprint import Unreadable

MASK = "[MASKED]"

_SECRET_NAME = (
    r"passw(?:or)?d|pwd|passphrase|secret|token|credentials?|authorization|cookie|signature"
    r"|(?:api|access|secret|private|subscription)[_-]?key"
)
_SECRET_KEY = re.compile(rf"(?:{_SECRET_NAME})\Z|password|secret", re.I)
_ABOUT_A_SECRET = re.compile(r"(?:name|path|file|dir|arn|type|version)s?\Z", re.I)  # `secret_name`
_BEFORE_A_SECRET = (
    r"""authorization(?:\\?["'])?[:=] ?(?:\\?["'])?(?:bearer|basic|token) +""",
    rf"""(?:{_SECRET_NAME})(?:=|\\?["']: ?\\?["'])["']?(?!(?:bearer|basic|token) )""",
    r"(?:password|(?:api|subscription)-?key|-token): ",
    r"--password ",
    r"""(?<!\S)(?:-u |--user[ =])["']?[\w.@-]{1,64}:(?!\d{1,5}\b)""",  # curl's, but not Docker's `1000:1000`
    r"[?&](?:key|sig|code|auth)=",
)
_SECRET_SETTING = re.compile(rf"""({"|".join(_BEFORE_A_SECRET)})[^\s&"'\\]+""", re.I)
_ADDRESSES = ("email_address", "phone_number", "iban")
_INVISIBLE = re.compile("[\xad\u200b-\u200f\u2060\ufeff]")
_DASH = re.compile("[\u2010-\u2013]")
_NOT_TEXT = "\ufffd"  # stands for bytes that did not decode; runs under 6 between them are taken for noise
_LEGIBLE = re.compile(f"[^{_NOT_TEXT}]{{6,}}")


def undisguised(text: str) -> str:
    if _NOT_TEXT in text:  # most of a binary file can be passed over
        text = _NOT_TEXT.join(_LEGIBLE.findall(text))
    data = text.encode("utf-8", "replace")
    decoded = unquote_to_bytes(data if " " in text else data.replace(b"+", b" ")).decode(errors="replace")
    return _DASH.sub("-", _INVISIBLE.sub("", unicodedata.normalize("NFKC", decoded)))


class _Masker:
    def __init__(self, detectors: Iterable[Detector]) -> None:
        self._detectors = tuple(detectors)

    @cached_property
    def _scanner(self) -> Scanner:
        return Scanner(self._detectors)

    def __call__(self, value: Any) -> Any:
        """A copy of JSON or text, without what a detector finds or a key such as `password` holds."""
        if isinstance(value, dict):
            return {self(key): self._member(str(key), member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, int) and value > 10**13 and self._text(str(value)) != str(value):
            return MASK
        return value

    def _member(self, key: str, value: Any) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if _SECRET_KEY.search(key) and not _ABOUT_A_SECRET.search(key):
            return MASK
        masked = self(value)
        # Some values are known only by their key: {"ssn": "123456789"}
        if isinstance(masked, str | int) and len(labelled := f"{key}: {masked}") < 100:
            return masked if self._text(labelled).endswith(f": {masked}") else MASK
        return masked

    def _text(self, text: str) -> str:
        if suspects := self._scanner.suspects(text):
            search, data = Search(), text.encode("utf-8", "surrogatepass")
            try:
                text = replaced(data, search.findings(data, suspects), lambda _: MASK)
                if None in suspects:
                    plain = undisguised(text)
                    data = plain.encode("utf-8", "surrogatepass")
                    if hidden := list(search.findings(data, self._scanner.suspects(plain))):
                        text = replaced(data, hidden, lambda _: MASK)
            except Unreadable:
                return MASK
        return _SECRET_SETTING.sub(rf"\1{MASK}", text) if "=" in text or ":" in text or "--" in text else text


mask_secrets = _Masker(DETECTORS)
# Nobody can approve a message or a payment without seeing whom it is for.
mask_for_approver = _Masker(detector for detector in DETECTORS if detector.name not in _ADDRESSES)


def shown(text: str) -> str:
    """A name or a path from a call, as a verdict may quote it."""
    return f"`{printable(mask_secrets(text[:4096]), 160)}`"
