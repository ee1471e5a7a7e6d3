"""The names under which MCP servers' tools are pinned. A query is kept only as a digest."""

import hashlib
import re
from urllib.parse import unquote

_CREDENTIAL = re.compile(
    r".*(token|secret|passw(or)?d|signature|credentials?|(api|access|subscription|auth|user)[-_]?key)"
    r"|key|sig|jwt|auth|authorization|bearer|pat|session([-_]?id)?",
    re.IGNORECASE,
)
_TWO_DIGESTS = re.compile(r"(.*)#([0-9a-f]{12})/([0-9a-f]{12})?", re.DOTALL)
_RANDOM_SEGMENT = re.compile(r"(?<=[^/]/)(?=[^/]*[0-9])[\w=~%-]{20,}(?=/|$)")


def server_key(url: str) -> str:
    """A query may choose the server, or only say who is calling. So it is digested with and without
    its credentials."""
    base, _, query = url.partition("?")
    if not query:
        return base
    fields = query.split("&")
    rest = "&".join(field for field in fields if not _CREDENTIAL.fullmatch(unquote(field.partition("=")[0])))
    return f"{base}#{_digest(query)}" + ("" if rest == query else f"/{rest and _digest(rest)}")


def server_url(key: str) -> str:
    return key.partition("#")[0]


def names_of(key: str) -> tuple[str, ...]:
    """The last is the one to pin under. An earlier release pinned under the first, and those pins hold."""
    if not (found := _TWO_DIGESTS.fullmatch(key)):
        return (key,)
    base, whole, rest = found.groups()
    return f"{base}#{whole}", f"{base}#{rest}" if rest else base


def family_of(key: str) -> str:
    """What is left of a URL without the parts that could differ for each user."""
    return key if key.startswith("stdio:") else _RANDOM_SEGMENT.sub("*", server_url(key))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
