"""Export spans and metrics with the OpenTelemetry SDK. Imported only when an endpoint is set.

All I/O happens on the SDK's own threads, behind bounded queues, so a call never waits for a collector.
"""

import logging
import threading
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.metrics import Meter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_core import to_json

from npamp_guard.core.calls import Call, Decision, Origin, Protocol, Side, TraceFacts
from npamp_guard.evidence import conventions, limits
from npamp_guard.evidence.chain import Record
from npamp_guard.evidence.context import TraceParent
from npamp_guard.evidence.conventions import Attributes
from npamp_guard.evidence.metrics import OTHER, SECONDS, LabelValues, Metrics
from npamp_guard.evidence.scrub import Scrubber, TooLarge
from npamp_guard.evidence.signals import Signal

logger = logging.getLogger(__name__)

NAME = "npamp-guard"
_TOKEN_BUCKETS = [4**power for power in range(14)]  # GenAI metrics: gen_ai.client.token.usage
# What the conventions take from a method's params: attribute, and the path to its value.
_A2A_PARAMS = {
    "a2a.message.id": ("message", "messageId"),
    "a2a.task.id": ("message", "taskId"),
    "a2a.tenant": ("tenant",),
    "gen_ai.conversation.id": ("message", "contextId"),
}
_PARAMS: dict[str, Mapping[str, tuple[str, ...]]] = {
    "prompts/get": {"gen_ai.prompt.name": ("name",)},
    **{f"resources/{verb}": {"mcp.resource.uri": ("uri",)} for verb in ("read", "subscribe", "unsubscribe")},
    **{name: {"a2a.task.id": ("id",)} for name in ("GetTask", "CancelTask", "SubscribeToTask")},
    **dict.fromkeys(("SendMessage", "SendStreamingMessage"), _A2A_PARAMS),
}


class CallSpan:
    def __init__(self, span: trace.Span, call: Record, content: Scrubber | None) -> None:
        self.context = _context_of(span)
        self._span = span
        self._call = call
        self._content = content
        self._refusal: str | None = None

    def decided(self, decision: Record) -> None:
        self._span.set_attributes(conventions.decision_attributes(decision))
        if decision["decision"] == str(Decision.REQUIRE_APPROVAL) and decision["enforced"]:
            self._span.add_event("npamp.held")
        elif decision["decision"] == str(Decision.DENY) and decision["enforced"]:
            self._refusal = decision["reason"]

    def end(self, outcome: Record, result: Any) -> None:
        attributes = conventions.outcome_attributes(self._call, outcome)
        if self._content is not None and result is not None:
            name = "gen_ai.tool.call.result" if self._call["tool"] else "npamp.response.content"
            attributes[name] = _as_text(result, self._content)
        self._span.set_attributes(attributes)
        if "error.type" in attributes:
            self._span.set_status(trace.StatusCode.ERROR, self._refusal or outcome.get("error"))
        self._span.end()


class Exporter:
    def __init__(
        self,
        signals: set[Signal],
        metrics: Metrics,
        scrub: Scrubber,
        record_content: bool,
        run_id: str | None,
    ) -> None:
        self._scrub = scrub
        self._content = scrub if record_content else None
        self._providers: list[TracerProvider | MeterProvider] = []
        self.tracer: trace.Tracer | None = None
        self._run_span: trace.Span | None = None
        self.run_context: TraceParent | None = None
        resource = _resource(under_run=run_id is not None)
        if Signal.METRICS in signals:
            reader = PeriodicExportingMetricReader(OTLPMetricExporter())
            meters = MeterProvider([reader], resource, shutdown_on_exit=False)
            self._providers.append(meters)
            _ConventionalMetrics(meters.get_meter(NAME, version(NAME)), metrics)
        if Signal.TRACES in signals:
            tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
            tracers.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
            self._providers.append(tracers)
            self.tracer = tracers.get_tracer(NAME, version(NAME))
            if run_id is not None:
                self._run_span = self.tracer.start_span(
                    f"{NAME} run", Context(), attributes={"npamp.run": run_id}
                )
                self.run_context = _context_of(self._run_span)
        self._complaints = _Complaints(scrub)

    def start_span(
        self,
        call: Call,
        fields: Record,
        parent: TraceParent | None,
        link: TraceParent | None,
        facts: TraceFacts | None,
    ) -> CallSpan | None:
        if self.tracer is None:
            return None
        operation = conventions.operation_of(fields)
        attributes = conventions.call_attributes(fields) | operation.attributes
        attributes |= self._from_params(operation.name, call.arguments)
        if facts is not None:
            attributes |= self._from_facts(call.protocol, facts)
        if self._content is not None and call.tool is not None:
            attributes["gen_ai.tool.call.arguments"] = _as_text(call.arguments, self._content)
        elif self._content is not None and call.content is not None:
            attributes["npamp.request.content"] = _as_text(call.content, self._content)
        prompt = attributes.get("gen_ai.prompt.name")
        context = Context()
        if parent is not None:
            context = trace.set_span_in_context(trace.NonRecordingSpan(self._remote(parent)), context)
        span = self.tracer.start_span(
            f"{operation.name} {prompt}" if prompt else operation.name,
            context,
            _kind(call, fields),
            attributes,
            [trace.Link(self._remote(link))] if link else None,
        )
        started = CallSpan(span, fields, self._content)
        if parent is not None:  # The next hop gets the state as it came, not as it was masked for export.
            started.context = started.context._replace(tracestate=parent.tracestate)
        return started

    def close(self) -> None:
        """Flushes for a bounded time, and no longer than it takes the collector to fail once."""
        if self._run_span is not None:
            self._run_span.end()
        flushes = [threading.Thread(target=provider.shutdown, daemon=True) for provider in self._providers]
        began = time.monotonic()
        failing = began - self._complaints.latest < limits.COMPLAINT_SECONDS
        deadline = began + limits.FLUSH_SECONDS / (10 if failing else 1)
        for flush in flushes:
            flush.start()
        for flush in flushes:
            while flush.is_alive() and time.monotonic() < deadline:
                if self._complaints.latest > began:  # The other signal may have a collector that is well.
                    deadline = min(deadline, self._complaints.latest + limits.FLUSH_SECONDS / 10)
                flush.join(0.01)
        if not any(flush.is_alive() for flush in flushes):
            self._complaints.close()

    def _remote(self, context: TraceParent) -> trace.SpanContext:
        state = context.tracestate and self._scrub.text(context.tracestate)
        return trace.SpanContext(
            int(context.trace_id, 16),
            int(context.span_id, 16),
            is_remote=context is not self.run_context,
            trace_flags=trace.TraceFlags(context.flags),
            trace_state=trace.TraceState.from_header([state]) if state else None,
        )

    def _from_params(self, operation: str, params: Any) -> Attributes:
        attributes: Attributes = {}
        for name, path in _PARAMS.get(operation, {}).items():
            value = params
            for key in path:
                value = value.get(key) if isinstance(value, dict) else None
            if isinstance(value, str):
                attributes[name] = self._scrub.name(value)
        return attributes

    def _from_facts(self, protocol: str, facts: TraceFacts) -> Attributes:
        named = {
            "jsonrpc.request.id": facts.request_id,
            "mcp.session.id": facts.session_id,
            f"{protocol}.protocol.version": facts.protocol_version,
        }
        attributes: Attributes = {
            name: self._scrub.name(str(value)) for name, value in named.items() if value is not None
        }
        if facts.streaming and protocol == Protocol.OPENAI:
            attributes["gen_ai.request.stream"] = True
        return attributes


def start_exporter(
    signals: set[Signal], metrics: Metrics, scrub: Scrubber, record_content: bool, run_id: str | None
) -> Exporter | None:
    try:
        return Exporter(signals, metrics, scrub, record_content, run_id)
    except Exception as error:  # The SDK has no error type of its own for a bad variable.
        logger.warning("The guard exports nothing; check the OTEL_* variables: %s", scrub.text(str(error)))
        return None


class _ConventionalMetrics:
    """Sends on the guard's own metrics, and adds the histograms that the conventions name."""

    def __init__(self, meter: Meter, metrics: Metrics) -> None:
        self._meter = meter
        self._values = LabelValues()
        self._series: set[tuple[object, ...]] = set()
        self._histograms: dict[str, Any] = {}
        for metric in metrics.all:
            about = (metric.name, metric.unit, metric.description)
            if metric.bounds:
                bounds = metric.bounds
                metric.export = meter.create_histogram(
                    *about, explicit_bucket_boundaries_advisory=bounds
                ).record
            else:
                metric.export = meter.create_counter(*about).add
        metrics.on_finished = self._finished

    def _finished(self, call: Record, outcome: Record) -> None:
        operation = conventions.operation_of(call)
        if operation.duration_metric is None:
            return
        labels = {name: str(value) for name, value in operation.attributes.items()}
        if kind := conventions.error_type(outcome):
            labels["error.type"] = kind
        self._record(operation.duration_metric, "s", outcome["duration_ms"] / 1000, labels)
        if operation.duration_metric != "gen_ai.client.operation.duration":
            return
        if "first_chunk_ms" in outcome:
            self._record(
                "gen_ai.client.operation.time_to_first_chunk", "s", outcome["first_chunk_ms"] / 1000, labels
            )
        for kind in ("input", "output") if "input_tokens" in outcome else ():
            typed = labels | {"gen_ai.token.type": kind}
            self._record("gen_ai.client.token.usage", "{token}", outcome[f"{kind}_tokens"], typed)

    def _record(self, name: str, unit: str, value: float, labels: dict[str, str]) -> None:
        if name not in self._histograms:
            bounds = SECONDS[2:] if unit == "s" else _TOKEN_BUCKETS
            self._histograms[name] = self._meter.create_histogram(
                name, unit, explicit_bucket_boundaries_advisory=bounds
            )
        labels = {label: self._values.bounded(label, text) for label, text in labels.items()}
        series = (name, *labels.items())
        if len(self._series) < limits.SERIES:
            self._series.add(series)
        self._histograms[name].record(
            value, labels if series in self._series else dict.fromkeys(labels, OTHER)
        )


class _Complaints(logging.Handler):
    """The SDK warns of every retry and every dropped span, URL and all. This says it once in a while."""

    def __init__(self, scrub: Scrubber) -> None:
        super().__init__(logging.WARNING)
        self.latest = self._said = float("-inf")
        self._scrub = scrub
        self._source = logging.getLogger("opentelemetry")
        self._source.addHandler(self)
        self._source.propagate = False

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("opentelemetry.trace"):  # About a caller's tracestate, which it quotes.
            return
        self.latest = time.monotonic()
        if self.latest - self._said >= limits.COMPLAINT_SECONDS:
            self._said = self.latest
            logger.warning("Telemetry may be lost; calls go on. %s", self._scrub.text(record.getMessage()))

    def close(self) -> None:
        self._source.removeHandler(self)
        self._source.propagate = not self._source.handlers
        super().close()


def _resource(*, under_run: bool) -> Resource:
    """Under `run` the app inherits the same variables, and OTEL_SERVICE_NAME is taken to be its name."""
    given = Resource.create()
    if under_run or str(given.attributes.get("service.name")).startswith("unknown_service"):
        return given.merge(Resource({"service.name": NAME, "service.version": version(NAME)}))
    return given


def _kind(call: Call, fields: Record) -> trace.SpanKind:
    """The ingress stands for the app and the egress for the server, whichever of the two is asking."""
    if call.origin is Origin.MODEL:
        return trace.SpanKind.INTERNAL
    sends = (fields["side"] == Side.INGRESS) == (call.origin is Origin.APP)
    return trace.SpanKind.CLIENT if sends else trace.SpanKind.SERVER


def _context_of(span: trace.Span) -> TraceParent:
    context = span.get_span_context()
    return TraceParent(f"{context.trace_id:032x}", f"{context.span_id:016x}", int(context.trace_flags))


def _as_text(value: Any, scrub: Scrubber) -> str:
    try:
        return to_json(scrub.value(value)).decode()
    except TooLarge:
        return f"(more than {limits.VALUE_CHARS} characters, or nested deeper than {limits.VALUE_DEPTH})"
