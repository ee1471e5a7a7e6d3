"""Which signals the standard `OTEL_*` variables ask for. Apart from otlp.py, which is slow to import."""

import logging
from collections.abc import Mapping
from enum import StrEnum

from npamp_guard.core.text import printable

logger = logging.getLogger(__name__)

PROTOCOL = "http/protobuf"


class Signal(StrEnum):
    TRACES = "TRACES"
    METRICS = "METRICS"


def wanted_signals(environ: Mapping[str, str]) -> set[Signal]:
    """A setting that cannot be met is a warning, not an error: under `run` it may be meant for the app."""

    def first(*names: str) -> tuple[str, str]:
        values = ((name, environ.get(name, "").strip().lower()) for name in names)
        return next(((name, value) for name, value in values if value), ("", ""))

    wanted: set[Signal] = set()
    if first("OTEL_SDK_DISABLED")[1] == "true":
        return wanted
    for signal in Signal:
        _, endpoint = first(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
        _, exporters = first(f"OTEL_{signal}_EXPORTER")
        if not endpoint or "otlp" not in (name.strip() for name in (exporters or "otlp").split(",")):
            continue
        variable, protocol = first(f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
        if protocol not in ("", PROTOCOL):
            problem = f"{variable} is {printable(protocol)}, and the guard speaks only {PROTOCOL} (port 4318)"
        elif not endpoint.startswith(("http://", "https://")):
            problem = "the OTLP endpoint does not start with http:// or https://"
        else:
            wanted.add(signal)
            continue
        logger.warning("The guard exports no %s: %s.", signal.lower(), problem)
    return wanted
