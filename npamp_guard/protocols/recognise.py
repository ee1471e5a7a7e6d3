"""Work out what a request is from what it sends, and refuse it if that is not certain."""

from dataclasses import replace
from typing import Any

from mcp_types import INVALID_REQUEST, PARSE_ERROR

from npamp_guard.core.calls import Call, Effect, EffectSource, Protocol, Verdict, denial
from npamp_guard.core.messages import Delivery, Request, media_type
from npamp_guard.formats import codings, strict_json
from npamp_guard.formats.strict_json import Ambiguous, NotJson
from npamp_guard.protocols import (
    a2a,
    agui,
    disguises,
    durable,
    http,
    jsonrpc,
    mcp,
    mcp_headers,
    openai,
    other_models,
    oversize,
)
from npamp_guard.protocols.jsonrpc import Invalid, InvalidMessageErrors, Message
from npamp_guard.protocols.reading import ErrorFormat, ParsedRequest
from npamp_guard.settings.model import Limits

_SURFACES = (mcp, a2a, durable, openai, agui, other_models)
_RPC_METHODS = mcp.METHOD_EFFECTS.keys() | a2a.METHOD_EFFECTS.keys()


class Unreadable(Exception):
    """The request cannot be judged. It is refused, in `voice`."""

    def __init__(self, verdict: Verdict, errors: ErrorFormat, *, forwardable: bool = True) -> None:
        super().__init__(verdict.reason)
        self.verdict = verdict
        self.errors = errors
        self.forwardable = forwardable  # whether --observe may let it through all the same


def ambiguity(problem: Exception) -> Verdict:
    return denial(
        "guard.ambiguous",
        f"The request cannot be judged: {problem}.",
        "Send it in a form that has one meaning; no policy allows this one.",
    )


def read_request(
    delivery: Delivery, limits: Limits, *, bridged: bool, known: Protocol | None
) -> ParsedRequest:
    """`known` is the JSON-RPC protocol that this URL has been seen to speak."""
    request = delivery.request
    try:
        http.require_well_formed(request)
    except Ambiguous as problem:
        raise Unreadable(ambiguity(problem), http.HttpErrors(400), forwardable=False) from None
    if mcp.is_announced(request):
        known = Protocol.MCP
    try:
        http.require_one_destination(
            request, loopback_hosts_alike=bridged or delivery.reverse_base is not None
        )
    except Ambiguous as problem:
        raise Unreadable(ambiguity(problem), http.HttpErrors(400), forwardable=False) from None
    body = b""
    try:
        body = codings.decode(request.headers, request.body, limits.body_bytes)
        return _read_body(delivery, body, limits, bridged=bridged, known=known)
    except codings.TooLarge:
        verdict = oversize.verdict(limits.body_bytes)
        raise Unreadable(verdict, oversize.errors(request.body), forwardable=False) from None
    except Invalid as invalid:
        raise Unreadable(ambiguity(invalid), InvalidMessageErrors(invalid)) from None
    except (Ambiguous, NotJson, codings.Undecodable) as problem:
        if known is None and b"jsonrpc" not in body.replace(b"\x00", b""):
            raise Unreadable(ambiguity(problem), http.HttpErrors(400)) from None
        code = INVALID_REQUEST if isinstance(problem, Ambiguous) else PARSE_ERROR
        raise Unreadable(ambiguity(problem), InvalidMessageErrors(Invalid(str(problem), code))) from None


def _read_body(
    delivery: Delivery, body: bytes, limits: Limits, *, bridged: bool, known: Protocol | None
) -> ParsedRequest:
    request = delivery.request
    expects_rpc = known is not None and (bool(body) or request.method == "POST")
    document = None
    try:
        document = content = strict_json.loads(body) if body or expects_rpc else None
    except NotJson:
        if expects_rpc or disguises.hides_a_call(body):
            raise
        content = body.decode(errors="replace")
    claims_json = document is not None or "json" in media_type(request.headers)
    if body and claims_json and disguises.declares_foreign_charset(request.headers):
        raise NotJson("the body is JSON, but its declared charset is not UTF-8")
    plain = http.describe(delivery, bridged=bridged, content=content)
    if request.websocket and (body or request.method != "GET"):
        raise Ambiguous("a WebSocket must open with a GET that has no body")
    if expects_rpc or jsonrpc.resembles(document, _RPC_METHODS):
        return _read_rpc(request, document, plain, limits, known)
    for surface in _SURFACES if not request.websocket else (mcp,):
        reading: ParsedRequest | None = surface.recognise(request, document, plain)
        if reading is not None:
            return reading
    return ParsedRequest(plain.protocol, (plain,), http.HttpErrors(), document)


def _read_rpc(
    request: Request, document: Any, plain: Call, limits: Limits, known: Protocol | None
) -> ParsedRequest:
    messages = jsonrpc.messages_in(document, limits.batch_calls)
    mcp_headers.require_agreement(request.headers, messages)
    hint = known or (Protocol.A2A if a2a.is_announced(request) else None)
    calls = tuple(_describe(message, plain, hint) for message in messages)
    if request.method != "POST":
        # No JSON-RPC transport does this, so the server may well act on the HTTP method instead.
        calls = tuple(replace(call, effect=max(call.effect, plain.effect)) for call in calls)
    protocol, is_batch = calls[0].protocol, isinstance(document, list)
    if any(call.protocol is not protocol for call in calls):
        protocol = Protocol.MCP if any(call.protocol is Protocol.MCP for call in calls) else Protocol.A2A
    errors = (a2a.errors if protocol is Protocol.A2A else mcp.errors)(messages, is_batch)
    return ParsedRequest(
        protocol, calls, errors, document, rpc_method=None if is_batch else document.get("method")
    )


def _describe(message: Message, plain: Call, hint: Protocol | None) -> Call:
    method = message.get("method")
    in_mcp, in_a2a = method is None or method in mcp.METHOD_EFFECTS, method in a2a.METHOD_EFFECTS
    if in_mcp and in_a2a:
        # `tasks/get`, `list` and `cancel`. A2A calls the task `id`, and its effects are the stricter.
        in_a2a = hint is not Protocol.MCP or "id" in jsonrpc.params_of(message)
    if in_a2a or (not in_mcp and hint is Protocol.A2A):
        return a2a.describe(message, plain)
    if in_mcp or hint is Protocol.MCP:
        return mcp.describe(message, plain)
    return replace(
        plain,
        method=message["method"],
        effect=Effect.DESTRUCTIVE,
        effect_source=EffectSource.UNKNOWN,
        arguments=message.get("params"),
        content=message,
    )
