"""An agent card names the URLs to call next. Behind a reverse listener they must lead through the guard."""

import logging
from collections.abc import Callable
from typing import Any

from npamp_guard.core.context import ReplyContext
from npamp_guard.core.text import printable
from npamp_guard.formats import json_edit, strict_json
from npamp_guard.formats.authority import rebased

log = logging.getLogger(__name__)

_INTERFACE_LISTS = (
    "supportedInterfaces",
    "supported_interfaces",
    "additionalInterfaces",
    "additional_interfaces",
)
_CARD_KEYS = ("skills", "capabilities", "protocolVersion", *_INTERFACE_LISTS)


def card_in(document: Any) -> dict[str, Any] | None:
    """The card, whether it is the whole document or a JSON-RPC result."""
    card = document.get("result", document) if isinstance(document, dict) else None
    is_card = isinstance(card, dict) and "name" in card and sum(key in card for key in _CARD_KEYS) >= 2
    return card if is_card else None


def is_signed(card: dict[str, Any]) -> bool:
    return bool(card.get("signatures"))


def interfaces(card: dict[str, Any]) -> list[dict[str, Any]]:
    """The objects in the card that have a `url` to call."""
    listed = [entry for key in _INTERFACE_LISTS if isinstance(card.get(key), list) for entry in card[key]]
    return [
        entry for entry in (card, *listed) if isinstance(entry, dict) and isinstance(entry.get("url"), str)
    ]


def reroute(card: dict[str, Any], through: Callable[[str], str]) -> bool:
    """Returns whether any URL changed."""
    changed = False
    for entry in interfaces(card):
        url = through(entry["url"])
        changed |= url != entry["url"]
        entry["url"] = url
    return changed


class CardRerouter:
    """Reads a whole JSON reply, in case it is an agent card."""

    def __init__(self, context: ReplyContext, base: str) -> None:
        self._context = context
        self._server = printable(context.delivery.request.authority)
        self._base = base

    async def whole(self, body: bytes) -> bytes:
        try:
            document = strict_json.loads(body)
        except ValueError:
            return body
        card = card_in(document)
        if card is None:
            return body
        changed = not is_signed(card) and reroute(card, lambda url: rebased(self._base, url))
        if any(not f"{entry['url']}/".startswith(f"{self._base}/") for entry in interfaces(card)):
            why = "is signed, so it cannot be rewritten" if is_signed(card) else "offers more than HTTP"
            log.warning(
                "The agent card of %s %s: a client that follows it will miss the guard", self._server, why
            )
        if not changed:
            return body
        self._context.note_rewrite(change="the agent card leads through the guard")
        return json_edit.spliced(body, document)


def card_rerouter(context: ReplyContext) -> CardRerouter | None:
    base = context.delivery.reverse_base
    return None if base is None else CardRerouter(context, base)
