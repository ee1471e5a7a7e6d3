"""What the console and the readiness route are told of a peer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from npamp_guard.core.calls import Side
from npamp_guard.identity import key_text
from npamp_guard.settings.peers import Peer
from npamp_guard.tunnel.channel import Channel


@dataclass(frozen=True, slots=True)
class PeerStatus:
    name: str
    key: str
    kind: str
    side: Side  # ours
    address: str  # where it is dialled; empty for a peer that dials us
    connected: bool
    alpn: str | None
    open_exchanges: int
    counters: Mapping[str, int]  # summed over its open associations
    last_error: str | None


def status_of(
    peer: Peer,
    name: str,
    side: Side,
    channels: Sequence[Channel],
    *,
    address: str = "",
    connected: bool,
    open_exchanges: int,
    last_error: str | None,
) -> PeerStatus:
    counters = Counter(associations=len(channels))
    for channel in channels:
        counters.update(channel.association.counters)
        counters.update(channel.counters)
    alpn = channels[-1].association.alpn if channels else None
    return PeerStatus(
        name,
        key_text(peer.key),
        peer.kind,
        side,
        address,
        connected,
        alpn,
        open_exchanges,
        counters,
        last_error,
    )
