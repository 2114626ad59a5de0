"""Starts each request's span, and ties the engine's work to it."""

import threading
from collections.abc import Mapping
from contextvars import ContextVar

from opentelemetry.trace import SpanKind
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from stoker import __version__
from stoker.config import TracingConfig
from stoker.engine.tracing import current_caller
from stoker.engine.tracing.export import create_provider
from stoker.engine.tracing.request_span import RequestSpan, Work

SPAN_NAME = "llm_request"
FLUSH_SECONDS = 1  # The longest that a collector can delay the exit.

_current_span: ContextVar[RequestSpan] = ContextVar("current_span")


class RequestTracer:
    """One engine's tracer. It leaves OpenTelemetry's global state to a program that embeds it."""

    def __init__(self, config: TracingConfig, model_name: str) -> None:
        self._provider = create_provider(config)
        self._tracer = self._provider.get_tracer("stoker", __version__)
        self._propagator = TraceContextTextMapPropagator()
        self._model_name = model_name
        self._spans: dict[Work, RequestSpan] = {}

    def start_call(self, headers: Mapping[str, str]) -> RequestSpan:
        """Start the span of the current task's request. Call its `finish_call` afterwards."""
        span = self._start_span(headers)
        _current_span.set(span)
        return span

    def on_opened(self, work: Work) -> None:
        """Add admitted work to its request's span. Outside of `start_call`, it gets its own."""
        if span := _current_span.get(None):
            span.add_work(work)
        else:
            request_id, headers = current_caller.get((None, {}))
            span = self._start_span(headers)
            span.add_work(work)
            span.finish_call(request_id)
        self._spans[work] = span

    def on_closed(self, work: Work) -> None:
        if span := self._spans.pop(work, None):
            span.finish_work(work)

    def close(self) -> None:
        """Send the last spans. The SDK's own timeout does not cover a call that is under way."""
        thread = threading.Thread(target=self._provider.shutdown, daemon=True)
        thread.start()
        thread.join(FLUSH_SECONDS)

    def _start_span(self, headers: Mapping[str, str]) -> RequestSpan:
        parent = self._propagator.extract(headers)
        attributes = {"gen_ai.response.model": self._model_name}
        return RequestSpan(self._tracer.start_span(SPAN_NAME, parent, SpanKind.SERVER, attributes))
