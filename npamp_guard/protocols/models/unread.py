"""Model APIs whose replies the guard cannot read. Offering them tools needs a waiver in the policy."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from npamp_guard.core.adapter import ParsedRequest
from npamp_guard.core.calls import Call, Protocol, Uninspectable, Verdict
from npamp_guard.core.errors import TransportFailure
from npamp_guard.core.messages import Headers, Request, Response, header
from npamp_guard.formats import sse, strict_json
from npamp_guard.protocols.http.errors import NO_RETRY, json_response
from npamp_guard.protocols.http.events import EventExchange
from npamp_guard.protocols.http.requests import routed_path
from npamp_guard.protocols.models.requests import invocation, objects, string_at

# boto3 and Google's SDK send a request again after a 502, and know no header that says not to.
_FAILED_DEPENDENCY = 424

# In lower case and without underscores: Google's servers take either spelling.
_TOOL_KEYS = frozenset({"tools", "functions", "toolconfig", "functiondeclarations"})
_STORED_TOOL_KEYS = frozenset({"assistantid", "agentid", "cachedcontent", "tooloutputs"})

_MODEL_IN_PATH = re.compile(r"/models?/(.+?)(?::[a-z]+|/(?:converse|invoke)[a-z-]*)$")


@dataclass(frozen=True, slots=True)
class Api:
    """One API, and the errors that its clients understand."""

    path: re.Pattern[str]
    keys: tuple[str, ...]  # a request has one of these; other services use some of the same paths
    error: Callable[[int, str], Any]
    has_error_events: bool = False
    refusal_headers: Headers = ()

    def refusal(self, verdict: Verdict) -> Response:
        return json_response(403, self.error(403, verdict.explanation), NO_RETRY + self.refusal_headers)

    def failure(self, failure: TransportFailure) -> Response:
        error = self.error(_FAILED_DEPENDENCY, failure.explanation)
        return json_response(_FAILED_DEPENDENCY, error, NO_RETRY)

    def interruption(self, message: str) -> bytes | None:
        if not self.has_error_events:
            return None
        return sse.encode(strict_json.dumps(self.error(_FAILED_DEPENDENCY, message)), b"error")


def _typed_error(status: int, message: str) -> Any:
    kind = "permission_error" if status == 403 else "api_error"
    return {"type": "error", "error": {"type": kind, "message": message}}


def _google_error(status: int, message: str) -> Any:
    name = "PERMISSION_DENIED" if status == 403 else "ABORTED"
    return {"error": {"code": status, "message": message, "status": name}}


_ANTHROPIC = Api(
    re.compile(r"/v1/messages(?:/batches)?$|:(?:stream)?rawpredict$"),
    ("messages", "requests"),
    _typed_error,
    has_error_events=True,
)
_GEMINI = Api(
    re.compile(r":(?:stream|batch)?generatecontent$|/v1[a-z0-9]*/interactions$"),
    ("contents", "batch", "input"),
    _google_error,
)
_BEDROCK = Api(
    re.compile(r"/model/.+/(?:converse(?:-stream)?|invoke(?:-with-response-stream)?)$"),
    (),
    lambda _, message: {"message": message},
    refusal_headers=((b"x-amzn-errortype", b"AccessDeniedException"),),
)
_OLLAMA = Api(re.compile(r"/api/(?:chat|generate)$"), ("model",), lambda _, message: {"error": message})
_COHERE = Api(re.compile(r"/v[12]/chat$"), ("model", "tools"), lambda _, message: {"message": message})
_MISTRAL_AGENTS = Api(re.compile(r"/v1/conversations(?:/[^/]+)?$"), ("inputs",), _typed_error)
_ASSISTANTS = Api(
    re.compile(r"/threads/(?:[^/]+/)?runs(?:/[^/]+/submit_tool_outputs)?$"),
    ("assistant_id", "tool_outputs"),
    _typed_error,
    has_error_events=True,
)
_BY_PATH = (_ANTHROPIC, _GEMINI, _BEDROCK, _OLLAMA, _COHERE, _MISTRAL_AGENTS, _ASSISTANTS)


def api_of(request: Request, path: str, members: dict[str, Any]) -> Api | None:
    """By its path where that is known, and behind a gateway's own path by what only it sends."""
    for api in _BY_PATH:
        if api.path.search(path) and (not members or not api.keys or any(key in members for key in api.keys)):
            return api
    if any("parts" in content for content in objects(members.get("contents"))):
        return _GEMINI
    if "messages" not in members:
        return None
    if "toolConfig" in members or "inferenceConfig" in members:
        return _BEDROCK
    if "anthropic_version" in members or header(request.headers, b"anthropic-version"):
        return _ANTHROPIC
    if any("input_schema" in tool for tool in objects(members.get("tools"))):
        return _ANTHROPIC
    return _OLLAMA if "model" in members and ("options" in members or "keep_alive" in members) else None


def recognise(request: Request, document: Any, plain: Call) -> ParsedRequest | None:
    if request.method != "POST" or not request.body:
        return None
    path = routed_path(request)
    members = document if isinstance(document, dict) else {}
    api = api_of(request, path, members)
    if api is None and "messages" in members and members.get("tools"):
        api = _ANTHROPIC  # an API unknown to us; most clients can show this error's message
    if api is None or (not members and b"{" not in request.body[:8]):
        return None
    # JSON that we could not read, as in UTF-16, may offer tools too.
    blind = (not members or _offers_tools(members)) and not path.endswith("/count_tokens")
    named = _MODEL_IN_PATH.search(path)
    servers = (string_at(server, "url") for server in objects(members.get("mcp_servers")))
    call = invocation(
        plain,
        Protocol.OPENAI,
        "chat",
        document,
        model=named[1] if named else string_at(members, "model"),
        reaches=tuple(filter(None, servers)),
        uninspectable=Uninspectable.MODEL_REPLIES if blind else None,
    )
    return ParsedRequest(Protocol.OPENAI, (call,), EventExchange(request, api), document)


def _offers_tools(value: Any) -> bool:
    """At any depth, as in a batch; or by naming something stored on the server, which may hold tools."""
    if isinstance(value, list):
        return any(map(_offers_tools, value))
    if not isinstance(value, dict):
        return False
    for key, member in value.items():
        spelling = key.casefold().replace("_", "")
        if member and (spelling in _TOOL_KEYS or spelling in _STORED_TOOL_KEYS or _offers_tools(member)):
            return True
    return False
