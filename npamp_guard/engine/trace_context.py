"""Find a call's place in a trace: the peer guard's span, the message, or the HTTP header, in that order."""

from msgspec import Struct

from npamp_guard.core.calls import TraceFacts
from npamp_guard.core.messages import Delivery, header
from npamp_guard.evidence import TraceParent


class TraceContext(Struct, frozen=True):
    parent: TraceParent | None = None
    link: TraceParent | None = None
    facts: TraceFacts | None = None


def trace_context_of(delivery: Delivery, facts: TraceFacts, cause: TraceParent | None) -> TraceContext:
    """`cause` is a span of the guard's own that led to this call: the parent, if the app names none."""
    if delivery.traceparent and (peers := TraceParent.parse(delivery.traceparent, delivery.tracestate)):
        return TraceContext(peers, None, facts)
    headers = delivery.request.headers
    in_header = header(headers, b"traceparent")
    if not (facts.traceparent or in_header):
        return TraceContext(cause, None, facts)
    candidates = [
        facts.traceparent and TraceParent.parse(facts.traceparent, facts.tracestate),
        in_header and TraceParent.parse(in_header, header(headers, b"tracestate")),
        cause,
    ]
    parent, link, *_ = *[each for each in candidates if isinstance(each, TraceParent)], None, None
    return TraceContext(parent, link, facts)
