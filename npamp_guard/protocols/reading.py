"""What a surface makes of a request.

Each surface has `recognise(request, document, plain) -> Reading | None`. `document` is the body as JSON, or
None; `plain` is the request described as ordinary HTTP, for the surface to refine.
"""

import typing
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from npamp_guard.core.calls import Call, Protocol, Verdict
from npamp_guard.core.errors import TransportFailure
from npamp_guard.core.messages import Headers, Response
from npamp_guard.formats import strict_json

# The openai SDK would otherwise send the request twice more after a 5xx.
NO_RETRY: Headers = ((b"x-should-retry", b"false"),)


class ErrorFormat(typing.Protocol):
    """Bad news, in a form that the protocol's clients survive and do not answer by sending again."""

    def refusal(self, verdict: Verdict) -> Response: ...

    def failure(self, failure: TransportFailure) -> Response: ...

    def interruption(self, message: str) -> bytes | None:
        """The last event of a stream that cannot go on. With None, the connection is broken instead."""


class Dialect(StrEnum):
    """The kinds of reply that can ask the app to run a tool."""

    CHAT = "chat"
    RESPONSES = "responses"
    AGUI = "agui"


@dataclass(frozen=True, slots=True)
class ParsedRequest:
    protocol: Protocol
    calls: tuple[Call, ...]  # more than one for a batch; all must be allowed
    errors: ErrorFormat
    document: Any = None
    dialect: Dialect | None = None
    rpc_method: str | None = None  # set when the body is one JSON-RPC request or notification


def json_response(status: int, value: Any, headers: Headers = ()) -> Response:
    return whole_response(status, b"application/json", strict_json.dumps(value), headers)


def whole_response(status: int, content_type: bytes, body: bytes, headers: Headers = ()) -> Response:
    framing = ((b"content-type", content_type), (b"content-length", b"%d" % len(body)))
    return Response(status, framing + headers, body)
