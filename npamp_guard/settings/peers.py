"""The keys that describe N-PAMP peers, and the backends that serve standard ones."""

from typing import Literal

from npamp_guard.settings.values import HttpUrl, PublicKey, Section


class Peer(Section):
    key: PublicKey
    kind: Literal["guard", "standard"] = "guard"


class DialledPeer(Peer):
    """An entry of `ingress.peers`."""

    url: str
    routes: tuple[str, ...] = ("**",)


class AdmittedPeer(Peer):
    """An entry of `egress.peers`."""

    name: str


class Backends(Section):
    mcp: HttpUrl | None = None
    a2a: HttpUrl | None = None
    http: HttpUrl | None = None


class LinkSettings(Section):
    """The `link` section: what holds for every association."""

    log_frames: bool = False
