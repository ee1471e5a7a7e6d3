"""Whom a call is for, as header fields of `Open`.

`Connection` names them, so every egress drops them before the request goes on, even one that is too old
to know them. A new field in `Open` itself would end the link with such an egress.
"""

from urllib.parse import quote, unquote

from npamp_guard.core.messages import Delivery, Headers, header, without
from npamp_guard.core.user import TOKEN_HEADER

_USER = b"npamp-user"


def with_user(delivery: Delivery) -> Headers:
    if not (delivery.user or delivery.user_token):
        return delivery.request.headers
    values = {_USER: quote(delivery.user), TOKEN_HEADER: delivery.user_token}
    fields = [(name, value.encode("latin-1")) for name, value in values.items() if value]
    names = [name for name, _ in fields]
    return (*without(delivery.request.headers, *names), *fields, (b"connection", b", ".join(names)))


def read(fields: Headers) -> tuple[str, str]:
    """The user's id and token. A field that `Connection` does not name is the app's, and not the peer's."""
    if not (connection := header(fields, b"connection")):
        return "", ""
    named = connection.encode("latin-1").split(b", ")
    user, token = (header(fields, name) if name in named else "" for name in (_USER, TOKEN_HEADER))
    return unquote(user), token
