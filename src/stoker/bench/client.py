"""The HTTP client of `stoker bench serve`, `stoker chat` and `stoker complete`."""

import asyncio
import json
import os
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

import aiohttp
import msgspec

from stoker.bench.config import POOLING_ROUTES, Endpoint
from stoker.bench.sse import Event, EventParser
from stoker.config import Secret
from stoker.errors import StokerError
from stoker.logs import escape_control_chars

# A burst of connections can overflow the server's backlog, and is then retried.
CONNECT_TIMEOUT_SECONDS = 60
LIST_TIMEOUT_SECONDS = 30
MAX_BODY_BYTES = 8 << 20
MAX_POOLING_BODY_BYTES = 1 << 30
MAX_MESSAGE_CHARS = 1000

_ROUTE_NAME = re.compile("(/chat)?/completions$|/(embeddings|rerank|pooling)$")


class ApiError(StokerError):
    """A request failed. `status` is its HTTP status, if that was the cause."""

    def __init__(self, cause: str, remedy: str = "", *, status: int | None = None) -> None:
        super().__init__(cause, remedy)
        self.status = status


class Unreachable(ApiError):
    """Nothing that speaks HTTP answers at the address."""


class ServedModel(NamedTuple):
    """An entry of /v1/models. `root` is the path or id that the model was loaded from."""

    name: str
    root: str | None


class Chunk(NamedTuple):
    """One streamed chunk of a completion or a chat completion, reduced to its first choice."""

    arrival_time: float  # On the `time.perf_counter` clock.
    has_choice: bool
    reasoning: str
    content: str
    finish_reason: str | None
    usage: dict[str, Any] | None


class PoolingReply(NamedTuple):
    """What a benchmark keeps of a reply with embeddings or scores."""

    arrival_time: float  # Of its last byte, on the `time.perf_counter` clock.
    usage: dict[str, Any]


class _PoolingBody(msgspec.Struct):
    """The parts of such a reply that are decoded. Its numbers are skipped, which is far faster."""

    data: list[msgspec.Raw] = []
    results: list[msgspec.Raw] = []
    usage: dict[str, Any] | None = None


class ApiClient:
    """A client of any OpenAI-compatible server, used as an async context manager.

    It follows no redirect, and nothing that it returns or raises holds a header's value.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        # Sent with each request, since aiohttp also sends a session's headers to a proxy.
        self._headers = {name: secret.value for name, secret in endpoint.headers.items()}
        self._secrets = _secret_pattern(endpoint.headers)
        parts = urlsplit(endpoint.url)
        self.address = f"{parts.scheme}://{parts.netloc}"
        root = _ROUTE_NAME.sub("", parts.path.rstrip("/"))
        if endpoint.is_pooling and parts.path.rstrip("/") != POOLING_ROUTES["infinity-embeddings"]:
            root = re.sub("/v[12]$", "", root) + "/v1"  # Also for /pooling and /v2/rerank.
        self._models_url = parts._replace(path=f"{root}/models").geturl()

    async def __aenter__(self) -> Self:
        # A server may close an idle connection just as we reuse it, which would count as its
        # failure. So only TLS connections, whose handshake would show in TTFT, are kept, briefly.
        if self.address.startswith("https"):
            verify = not self.endpoint.insecure
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2, ssl=verify)
        else:
            connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(
            connector=connector,
            proxy=self.endpoint.proxy.value if self.endpoint.proxy else None,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_SECONDS),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def list_models(self, timeout_seconds: float = LIST_TIMEOUT_SECONDS) -> list[ServedModel]:
        """Return the server's models, of which there is at least one. Raises ApiError."""
        url = self._models_url
        timeout_seconds = min(timeout_seconds, self.endpoint.timeout_seconds)
        try:
            async with (
                asyncio.timeout(timeout_seconds),
                self._session.get(url, headers=self._headers, allow_redirects=False) as response,
            ):
                body = await _read_body(response)
        except (aiohttp.ClientError, OSError) as error:
            raise Unreachable(self._redact(_describe_failure(error, timeout_seconds))) from None
        if response.status != 200:
            reason = self._redact(_describe_status(response, body))
            raise ApiError(
                f"{self.address} did not list its models ({reason}).", status=response.status
            )
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            models = [
                ServedModel(str(entry["id"]), str(entry.get("root") or "") or None)
                for entry in json.loads(body)["data"]
            ]
            if models:
                return models
        raise ApiError(f"{self.address} lists no models.")

    async def stream(
        self, body: bytes, request_id: str | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """Post a JSON body that asks for a stream, and yield its chunks. Raises ApiError.

        Closing the generator closes the connection, which aborts the request.
        """
        decoder = _ChunkDecoder()
        async with self._post(body, request_id) as response:
            parser = EventParser()
            while not decoder.is_done:
                data = await response.content.readany()
                now = time.perf_counter()
                for event in parser.feed(data) if data else parser.close():
                    if chunk := decoder.decode(event, now):
                        yield chunk
                if not data:
                    break
            if not response.content.at_eof():
                # Let the body end, so that the server does not see a client that disconnected.
                with suppress(aiohttp.ClientError, OSError):
                    await asyncio.wait_for(_read_body(response), 0.1)
            decoder.check_complete(response.content_type)

    async def pool(self, body: bytes, request_id: str | None = None) -> PoolingReply:
        """Post a JSON body to a pooling route, and read the whole reply. Raises ApiError."""
        async with self._post(body, request_id) as response:
            data = await _read_bytes(response, MAX_POOLING_BODY_BYTES)
            now = time.perf_counter()
            try:
                if response.content_type == "application/octet-stream":
                    metadata = response.headers.get("metadata", "{}")
                    reply = msgspec.json.decode(metadata, type=_PoolingBody)
                    return PoolingReply(now, reply.usage or {})
                reply = msgspec.json.decode(data, type=_PoolingBody)
            except (ValueError, RecursionError):
                reply = _PoolingBody()
            if not (reply.data or reply.results):
                raise ApiError(
                    f"The response ({response.content_type}) held no embeddings or scores."
                )
            return PoolingReply(now, reply.usage or {})

    @asynccontextmanager
    async def _post(
        self, body: bytes, request_id: str | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a successful response. Any failure, also while it is read, becomes an ApiError."""
        headers = self._headers | {"Content-Type": "application/json"}
        if request_id:
            headers["X-Request-Id"] = request_id
        try:
            async with self._session.post(
                self.endpoint.url, data=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    reason = _describe_status(response, await _read_body(response))
                    raise ApiError(reason, status=response.status)
                yield response
        except ApiError as error:
            raise ApiError(self._redact(str(error)), status=error.status) from None
        except (aiohttp.ClientError, OSError) as error:
            error_type = (
                Unreachable if isinstance(error, aiohttp.ClientConnectorError) else ApiError
            )
            reason = _describe_failure(error, self.endpoint.timeout_seconds)
            raise error_type(self._redact(reason)) from None

    def _redact(self, text: str) -> str:
        """Make a server's message safe to print: some quote the API key that they refuse."""
        return escape_control_chars(
            " ".join(self._secrets.sub("<secret>", text).split())[:MAX_MESSAGE_CHARS]
        )


class _ChunkDecoder:
    """Decodes the events of one stream, and tracks whether the stream is complete."""

    def __init__(self) -> None:
        self.is_done = False  # The server has sent [DONE].
        self._has_choice = False
        self._has_finish_reason = False

    def decode(self, event: Event, now: float) -> Chunk | None:
        """Return an event's chunk, or None if it has none. Raises ApiError for an error event."""
        if event.name == "error":
            raise ApiError(f"Error event: {_error_message(event.data)}")
        if event.name == "ping" or self.is_done:
            return None
        if event.data == "[DONE]":
            self.is_done = True
            return None
        try:
            chunk = json.loads(event.data)
            if chunk.get("error") or chunk.get("object") == "error":
                raise ApiError(f"Error event: {_error_message(event.data)}")
            usage = dict(chunk["usage"]) if chunk.get("usage") else None
            if not (choices := chunk.get("choices")):
                return Chunk(now, False, "", "", None, usage)
            choice = choices[0]
            delta = choice.get("delta") or {}
            reasoning = _text_or_empty(delta.get("reasoning") or delta.get("reasoning_content"))
            content = _text_or_empty(choice.get("text") or delta.get("content"))
        except (ValueError, AttributeError, LookupError, TypeError, RecursionError):
            raise ApiError("An event was cut short or is not a completion chunk.") from None
        self._has_choice = True
        if finish_reason := choice.get("finish_reason"):
            self._has_finish_reason = True
        return Chunk(now, True, reasoning, content, finish_reason, usage)

    def check_complete(self, content_type: str) -> None:
        if not self._has_choice:
            raise ApiError(f"The response ({content_type}) held no completion chunk.")
        if not (self._has_finish_reason or self.is_done):
            raise ApiError("The stream ended with neither a finish_reason nor [DONE].")


def describe_timeout(seconds: float) -> str:
    return f"No complete response within {seconds:g} s."


def _text_or_empty(value: object) -> str:
    return value if isinstance(value, str) else ""


async def _read_body(response: aiohttp.ClientResponse) -> str:
    return (await _read_bytes(response, MAX_BODY_BYTES)).decode(errors="replace")


async def _read_bytes(response: aiohttp.ClientResponse, max_bytes: int) -> bytearray:
    """Read a body, and stop once it is over `max_bytes`."""
    body = bytearray()
    async for data in response.content.iter_any():
        body += data
        if len(body) > max_bytes:
            break
    return body


def _error_message(body: str) -> str:
    """Return the message in any of the error formats that servers use, or else the whole body."""
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return body
    for key in ("error", "detail", "message"):
        if isinstance(value, dict) and value.get(key):
            value = value[key]
    return value if isinstance(value, str) else body


def _describe_status(response: aiohttp.ClientResponse, body: str) -> str:
    return f"HTTP {response.status}: {_error_message(body).strip() or response.reason}"


def _describe_failure(error: Exception, timeout_seconds: float) -> str:
    match error:
        case aiohttp.ConnectionTimeoutError():
            return f"No connection within {CONNECT_TIMEOUT_SECONDS} s."
        case TimeoutError():
            return describe_timeout(timeout_seconds)
        case aiohttp.ClientConnectorCertificateError():
            return (
                "The server's TLS certificate is not trusted; "
                "set SSL_CERT_FILE to its CA, or benchmark with --insecure."
            )
        case aiohttp.ClientSSLError():
            return "The TLS handshake failed; the server may speak plain HTTP."
        case aiohttp.ClientConnectorError():
            # asyncio words every failure as "Connect call failed". Resolver codes are negative.
            code = error.errno or 0
            return f"Cannot connect: {os.strerror(code) if code > 0 else error.os_error}."
        case aiohttp.ClientHttpProxyError():
            return f"The proxy answered HTTP {error.status}."
        case aiohttp.ClientResponseError():
            return "The response is not valid HTTP."
        case aiohttp.ClientPayloadError() | aiohttp.ClientConnectionError() | OSError():
            return "The connection closed before the response was complete."
    return f"The request could not be sent ({type(error).__name__})."


def _secret_pattern(headers: Mapping[str, Secret]) -> re.Pattern[str]:
    """Make a pattern that matches the value of any of the headers."""
    values = {secret.value.strip() for secret in headers.values()} - {""}
    values |= {value.split()[-1] for value in values}  # The token without its "Bearer".
    # A value as short as "1" is hidden only as a whole word, or it would spoil every message.
    patterns = [
        re.escape(value) if len(value) >= 8 else rf"(?<!\w){re.escape(value)}(?!\w)"
        for value in sorted(values, key=len, reverse=True)
    ]
    return re.compile("|".join(patterns) or "(?!)")
