"""An agent card names the URLs to call next. Behind a reverse listener they must lead through the guard."""

from collections.abc import Callable
from typing import Any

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
