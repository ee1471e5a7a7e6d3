"""Find a call's place in a trace: the peer guard's span, MCP's `_meta`, or the HTTP header, in that order."""

from dataclasses import dataclass
from typing import Any

from npamp_guard.core.calls import Call, Protocol
from npamp_guard.core.messages import Delivery
from npamp_guard.evidence import RpcFacts, TraceParent
from npamp_guard.protocols import jsonrpc

_WANTED = frozenset((b"traceparent", b"tracestate", b"mcp-session-id", b"mcp-protocol-version"))


@dataclass(frozen=True, slots=True)
class TraceContext:
    parent: TraceParent | None = None
    link: TraceParent | None = None
    facts: RpcFacts | None = None


def lineage_of(call: Call, delivery: Delivery | None) -> TraceContext:
    """With no `delivery`, the call is a message on a socket or a pipe."""
    fields = delivery.request.headers if delivery else ()
    headers = {name: value.decode("latin-1") for raw, value in fields if (name := raw.lower()) in _WANTED}
    body: dict[str, Any] = call.content if isinstance(call.content, dict) else {}
    meta = jsonrpc.params_of(body).get("_meta") if call.protocol is Protocol.MCP else None

    parent = link = None
    if delivery is not None and delivery.traceparent:
        parent = TraceParent.parse(delivery.traceparent, delivery.tracestate)
    if parent is None:
        if isinstance(meta, dict):
            parent = TraceParent.parse(meta.get("traceparent"), meta.get("tracestate"))
        if b"traceparent" in headers:
            ambient = TraceParent.parse(headers[b"traceparent"], headers.get(b"tracestate"))
            parent, link = (parent, ambient) if parent else (ambient, None)
    facts = RpcFacts(
        request_id=body.get("id") if "jsonrpc" in body else None,
        session_id=headers.get(b"mcp-session-id"),
        protocol_version=headers.get(b"mcp-protocol-version"),
        streaming=body.get("stream") is True,
    )
    return TraceContext(parent, link, facts)
