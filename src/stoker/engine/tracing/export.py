"""Sends spans to a collector, through a bounded queue and from a thread of their own."""

import logging
import os
import secrets
import time

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator

from stoker import __version__
from stoker.config import TracingConfig
from stoker.errors import UsageError

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 60


def create_provider(config: TracingConfig) -> TracerProvider:
    """Set up the SDK, which reads its own OTEL_* variables. Nothing is contacted yet."""
    defaults = Resource.create({"service.name": "stoker", "service.version": __version__})
    resource = defaults.merge(OTELResourceDetector().detect())
    try:
        provider = TracerProvider(
            resource=resource, shutdown_on_exit=False, id_generator=_SystemIdGenerator()
        )
        provider.add_span_processor(BatchSpanProcessor(_create_exporter(config)))
    except Exception as error:  # The SDK has no common class for its errors about settings.
        raise UsageError(
            f"Tracing cannot start: {str(error).rstrip('.')}.", "Check the OTEL_* variables."
        ) from None
    return provider


def limit_sdk_logging() -> None:
    """Keep the SDK from filling the log while a collector is down, or from quoting a header."""
    sdk_log = logging.getLogger("opentelemetry")
    sdk_log.propagate = False
    sdk_log.addHandler(_SdkLogHandler(logging.WARNING))


class _SystemIdGenerator(IdGenerator):
    """The SDK's own draws from the `random` module, which a program with an `LLM` may seed."""

    def generate_span_id(self) -> int:
        return 1 + secrets.randbelow(2**64 - 1)

    def generate_trace_id(self) -> int:
        return 1 + secrets.randbelow(2**128 - 1)


class _SdkLogHandler(logging.Handler):
    """Passes on one of the SDK's warnings a minute."""

    _next_log_time = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("opentelemetry.trace"):  # A client sent a bad tracestate.
            return
        if record.name == "opentelemetry.util.re":  # Its message would show the secret.
            log.warning("OTEL_EXPORTER_OTLP_*HEADERS must be URL-encoded name=value pairs")
        elif time.monotonic() >= self._next_log_time:
            self._next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS
            log.warning("Requests go on, but their traces may be lost: %s", record.getMessage())


def _create_exporter(config: TracingConfig) -> SpanExporter:
    if config.protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(config.endpoint)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    # As in vLLM there is no TLS, unless the scheme is https or the SDK's variables say otherwise.
    variables = ("OTEL_EXPORTER_OTLP_TRACES_INSECURE", "OTEL_EXPORTER_OTLP_INSECURE")
    setting = next(filter(None, map(os.environ.get, variables)), "true")
    insecure = setting.lower() == "true" and not config.endpoint.startswith("https:")
    return over_grpc.OTLPSpanExporter(config.endpoint, insecure=insecure)
