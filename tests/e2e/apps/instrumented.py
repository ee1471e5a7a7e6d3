"""The harness's MAF app with Agent Framework's observability on, and an MCP server with OpenTelemetry's."""

import asyncio
import json
import runpy
import sys
from pathlib import Path

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))

if sys.argv[1] == "server":
    from npamp_guard.demo.hosting import hosted
    from npamp_guard.demo.notes import notes_server

    with hosted(notes_server([]).streamable_http_app()) as origin:
        print(f"{origin}/mcp", flush=True)
        sys.stdin.read()
else:
    from agent_framework.observability import enable_instrumentation

    enable_instrumentation()
    app = runpy.run_path(Path(__file__).parents[2] / "harness" / "maf_app.py")
    with trace.get_tracer("app").start_as_current_span("main"):
        asyncio.run(app["agent"](**json.loads(sys.argv[1])))
