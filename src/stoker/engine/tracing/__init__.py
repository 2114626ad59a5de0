"""OpenTelemetry traces: a span for each request.

The modules in this package import OpenTelemetry, so they are imported only if tracing is on.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

# The id and the trace headers that a caller of the Python API gave with the current request.
current_caller: ContextVar[tuple[str | None, Mapping[str, str]]] = ContextVar("current_caller")


@contextmanager
def called_by(request_id: str, trace_headers: Mapping[str, str] | None) -> Iterator[None]:
    """Give this id and parent to the span of a request that is submitted in the block."""
    token = current_caller.set((request_id, trace_headers or {}))
    try:
        yield
    finally:
        current_caller.reset(token)
