"""The `endpoint-load-metrics` header, an ORCA load report that gateways balance by."""

import json
from collections.abc import Callable
from typing import NamedTuple

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_FORMAT_HEADER = b"endpoint-load-metrics-format"
_REPORT_HEADER = b"endpoint-load-metrics"


class Load(NamedTuple):
    """The values of the gauges that have these names after `vllm:`."""

    kv_cache_usage_perc: float
    num_requests_waiting: float


def _format_text(load: Load) -> str:
    pairs = (f"named_metrics.{name}={value}" for name, value in load._asdict().items())
    return f"TEXT {', '.join(pairs)}"


def _format_json(load: Load) -> str:
    return f"JSON {json.dumps({'named_metrics': load._asdict()})}"


_FORMATTERS = {b"text": _format_text, b"json": _format_json}


def report_load(app: ASGIApp, get_load: Callable[[], Load]) -> ASGIApp:
    """Wrap `app` to add the header to the reply of any request that names a known format."""

    async def reported(scope: Scope, receive: Receive, send: Send) -> None:
        asked = (value.lower() for name, value in scope["headers"] if name == _FORMAT_HEADER)
        if (format_load := _FORMATTERS.get(next(asked, b""))) is None:
            await app(scope, receive, send)
            return

        async def send_with_load(message: Message) -> None:
            if message["type"] == "http.response.start":
                header = (_REPORT_HEADER, format_load(get_load()).encode())
                message["headers"] = [*message["headers"], header]
            await send(message)

        await app(scope, receive, send_with_load)

    return reported
