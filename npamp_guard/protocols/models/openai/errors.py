"""Refusals and failures, as OpenAI's SDKs read them."""

from msgspec import Struct

from npamp_guard.core.calls import Verdict
from npamp_guard.core.errors import TransportFailure
from npamp_guard.core.messages import Response
from npamp_guard.formats import sse, strict_json
from npamp_guard.protocols.http.errors import NO_RETRY, json_response


class OpenAIErrors(Struct, frozen=True):
    has_typed_events: bool = False

    def refusal(self, verdict: Verdict) -> Response:
        error = _error(verdict.explanation, "permission_error", "policy_denied")
        return json_response(403, {"error": error}, NO_RETRY)

    def failure(self, failure: TransportFailure) -> Response:
        return json_response(502, {"error": _error(failure.explanation)}, NO_RETRY)

    def interruption(self, message: str) -> bytes:
        # The SDK raises on an `error` member. It raises nothing on `response.failed`.
        error = _error(message)
        if self.has_typed_events:
            return sse.encode(strict_json.dumps({**error, "type": "error", "error": error}), b"error")
        return sse.encode(strict_json.dumps({"error": error}))


def _error(message: str, kind: str = "server_error", code: str = "bad_gateway") -> dict[str, str | None]:
    return {"message": message, "type": kind, "param": None, "code": code}
