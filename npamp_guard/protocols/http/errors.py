"""Responses of the guard's own making."""

from typing import Any

from msgspec import Struct

from npamp_guard.core.calls import Verdict, denial
from npamp_guard.core.errors import TransportFailure
from npamp_guard.core.messages import Headers, Response
from npamp_guard.formats import strict_json

# The openai SDK would otherwise send the request twice more after a 5xx.
NO_RETRY: Headers = ((b"x-should-retry", b"false"),)


class HttpErrors(Struct, frozen=True):
    status: int = 403

    def refusal(self, verdict: Verdict) -> Response:
        error = {"type": "policy_denied", "code": verdict.rule, "message": verdict.explanation}
        return json_response(self.status, {"error": error}, NO_RETRY)

    def failure(self, failure: TransportFailure) -> Response:
        return json_response(
            502, {"error": {"type": "bad_gateway", "message": failure.explanation}}, NO_RETRY
        )

    def interruption(self, message: str) -> bytes | None:
        return None


def ambiguity(problem: Exception) -> Verdict:
    return denial(
        "guard.ambiguous",
        f"The request cannot be judged: {problem}.",
        "Send it in a form that has one meaning; no policy allows this one.",
    )


def json_response(status: int, value: Any, headers: Headers = ()) -> Response:
    return whole_response(status, b"application/json", strict_json.dumps(value), headers)


def whole_response(status: int, content_type: bytes, body: bytes, headers: Headers = ()) -> Response:
    framing = ((b"content-type", content_type), (b"content-length", b"%d" % len(body)))
    return Response(status, framing + headers, body)
