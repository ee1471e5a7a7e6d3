"""Everything between a `Delivery` on one guard and the `Hop` on the other."""

from npamp_guard.tunnel.dialler import Dialler
from npamp_guard.tunnel.listener import Listener
from npamp_guard.tunnel.status import PeerStatus

__all__ = ["Dialler", "Listener", "PeerStatus"]
