"""Behind a reverse listener, keep the server's own address out of what tells the app where to go next."""

import logging
from collections.abc import Callable
from dataclasses import replace
from urllib.parse import urlsplit

from npamp_guard.core.messages import Request, Response, header, without
from npamp_guard.core.text import printable
from npamp_guard.formats import strict_json
from npamp_guard.protocols import a2a_card
from npamp_guard.protocols.http import parse_authority

log = logging.getLogger(__name__)


def _through(base: str, url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https"):
        return url
    return base + url[len(f"{parts.scheme}://{parts.netloc}") :]


def with_own_location(
    response: Response, request: Request, base: str, note: Callable[[str], None]
) -> Response:
    """Only where the server was not told the listener's name, and so could not use it."""
    location = header(response.headers, b"location")
    origin = f"{request.scheme}://{request.authority}"
    told = parse_authority(header(request.headers, b"host"), request.scheme)
    if not location.startswith(origin + "/") or told != (request.host, request.port):
        return response
    note("Location leads through the guard")
    field = (b"location", _through(base, location).encode("latin-1"))
    return replace(response, headers=(*without(response.headers, b"location"), field))


class CardRerouter:
    """Watches a whole JSON reply, in case it is an agent card."""

    def __init__(self, request: Request, base: str, note: Callable[[str], None]) -> None:
        self._server = printable(request.authority)
        self._base = base
        self._note = note

    async def whole(self, body: bytes) -> bytes:
        try:
            document = strict_json.loads(body)
        except ValueError:
            return body
        card = a2a_card.card_in(document)
        if card is None:
            return body
        changed = not a2a_card.is_signed(card) and a2a_card.reroute(
            card, lambda url: _through(self._base, url)
        )
        if any(not f"{entry['url']}/".startswith(f"{self._base}/") for entry in a2a_card.interfaces(card)):
            why = (
                "is signed, so it cannot be rewritten"
                if a2a_card.is_signed(card)
                else "offers more than HTTP"
            )
            log.warning(
                "The agent card of %s %s: a client that follows it will miss the guard", self._server, why
            )
        if not changed:
            return body
        self._note("the agent card leads through the guard")
        return strict_json.dumps(document)
