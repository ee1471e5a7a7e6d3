"""The person on whose behalf a call is made."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_USER_ID_CHARS = 256


@dataclass(frozen=True, slots=True)
class User:
    id: str = ""  # empty when unknown
    issuer: str = ""  # of the token that proved `id`; empty if `id` is only the app's word
    claims: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # of that token
    alias: str = ""  # the app's own name for a verified user, if it gave one
    token_problem: str = ""  # why a token in the request was not accepted. Never quotes the token

    @property
    def verified(self) -> bool:
        return bool(self.issuer)

    @property
    def name_in_app(self) -> str:
        return self.alias if self.verified else self.id


NOBODY = User()


def claimed_user(name: object) -> User:
    """Whoever the app says it is. An unfit name is dropped whole: cut short, it could be another's."""
    if isinstance(name, str) and len(name) <= MAX_USER_ID_CHARS and name.strip().isprintable():
        return User(name.strip())
    return NOBODY
