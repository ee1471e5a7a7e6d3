"""OAuth's metadata for a protected resource (RFC 9728), behind a reverse listener.

A client checks that the metadata names the URL that it is calling, which there is the listener's.
"""

from collections.abc import Sequence
from typing import Any

from npamp_guard.core.adapter import Exchange, Inspector, ParsedRequest
from npamp_guard.core.calls import Call
from npamp_guard.core.context import OpenCall
from npamp_guard.core.messages import Request, Response
from npamp_guard.formats import json_edit, strict_json
from npamp_guard.formats.authority import is_at, rebased
from npamp_guard.protocols.http.errors import HttpErrors

WELL_KNOWN = "/.well-known/oauth-protected-resource"


def recognise(request: Request, document: Any, plain: Call) -> ParsedRequest | None:
    if request.method != "GET" or WELL_KNOWN not in request.target.partition("?")[0]:
        return None
    return ParsedRequest(plain.protocol, (plain,), _MetadataExchange(HttpErrors()), document)


class _MetadataExchange(Exchange):
    async def inspector(self, head: Response, calls: Sequence[OpenCall]) -> Inspector | None:
        base = calls[0].delivery.reverse_base
        return None if base is None else _Metadata(calls[0], base)


class _Metadata:
    def __init__(self, call: OpenCall, base: str) -> None:
        self._call = call
        self._base = base

    async def whole(self, body: bytes) -> bytes:
        try:
            document = strict_json.loads(body)
        except ValueError:
            return body
        resource = document.get("resource") if isinstance(document, dict) else None
        # Metadata that claims another server's name must still fail the client's check.
        if not isinstance(resource, str) or not is_at(resource, self._call.delivery.request):
            return body
        self._call.note_rewrite(change="the OAuth resource is the guard's listener")
        return json_edit.spliced(body, document | {"resource": rebased(self._base, resource)})
