"""The HTTP side: list a server's models, and time one streamed request."""

import asyncio
import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

import aiohttp

from stoker.bench.options import Target
from stoker.bench.reply import Prompt, Reply, StreamFailed, error_message
from stoker.bench.sse import EventReader
from stoker.config import Secret
from stoker.errors import StokerError
from stoker.logs import printable

CONNECT_SECONDS = 60  # A burst of connections can overflow the server's backlog and be retried.
LISTING_SECONDS = 30
MAX_BODY_BYTES = 8 << 20
MAX_MESSAGE_CHARS = 300


class Unreachable(StokerError):
    """Nothing that speaks HTTP answers at the address."""


class NoListing(StokerError):
    """The server answers, but does not list its models."""


class Model(NamedTuple):
    name: str
    root: str | None


class Client:
    """An async context manager. Nothing that it returns or raises holds a header's value."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._secrets = _secret_pattern(target.headers)
        parts = urlsplit(target.url)
        self.address = f"{parts.scheme}://{parts.netloc}"
        root = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self._models_url = parts._replace(path=f"{root}/models").geturl()

    async def __aenter__(self) -> Self:
        # A server may close an idle connection just as we reuse it, which would count as its
        # failure. So only TLS connections, whose handshake would show in TTFT, are kept, briefly.
        if self.address.startswith("https"):
            verify = not self._target.insecure
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2, ssl=verify)
        else:
            connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers={name: secret.value for name, secret in self._target.headers.items()},
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def models(self) -> list[Model]:
        seconds = min(LISTING_SECONDS, self._target.timeout_seconds)
        try:
            async with (
                asyncio.timeout(seconds),
                self._session.get(self._models_url, allow_redirects=False) as response,
            ):
                body = await _read_body(response)
        except (aiohttp.ClientError, OSError) as error:
            raise Unreachable(
                f"Cannot reach a server at {self.address}. {self._clean(_explain(error, seconds))}",
                "Check that it is running, and --base-url or --host and --port.",
            ) from None
        if response.status != 200:
            refused = response.status in (401, 403)
            raise NoListing(
                f"{self.address} did not list its models ({self._clean(_status(response, body))}).",
                "Set OPENAI_API_KEY to its key." if refused else "Name one with --model.",
            )
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            entries = json.loads(body)["data"]
            if models := [Model(str(e["id"]), str(e.get("root") or "") or None) for e in entries]:
                return models
        raise NoListing(f"{self.address} lists no models.", "Name one with --model.")

    async def send(
        self, prompt: Prompt, fields: Mapping[str, Any], request_id: str | None = None
    ) -> Reply:
        """Stream one completion. A failure is recorded in the reply, never raised."""
        body = json.dumps(self._body(prompt, fields)).encode()
        headers = {"Content-Type": "application/json"}
        if request_id:
            headers["X-Request-Id"] = request_id
        reply = Reply(prompt, sent=time.perf_counter())
        try:
            async with (
                asyncio.timeout(self._target.timeout_seconds),
                self._session.post(
                    self._target.url, data=body, headers=headers, allow_redirects=False
                ) as response,
            ):
                await _read_stream(response, reply)
        except StreamFailed as error:
            reply.error = self._clean(str(error))
        except (aiohttp.ClientError, OSError) as error:
            reply.error = self._clean(_explain(error, self._target.timeout_seconds))
        return reply

    def _body(self, prompt: Prompt, fields: Mapping[str, Any]) -> dict[str, Any]:
        body: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
        if self._target.chat:
            body["messages"] = [{"role": "user", "content": prompt.content}]
            body["max_completion_tokens"] = prompt.max_tokens
        else:
            body["prompt"] = prompt.content
            body["max_tokens"] = prompt.max_tokens
        body.update(fields)
        if prompt.model:
            body["model"] = prompt.model
        return body

    def _clean(self, text: str) -> str:
        """Make a server's words fit to show: some quote the key that they refuse."""
        text = " ".join(self._secrets.sub("<secret>", text).split())
        if len(text) > MAX_MESSAGE_CHARS:
            text = text[:MAX_MESSAGE_CHARS] + "..."
        return printable(text)


async def _read_stream(response: aiohttp.ClientResponse, reply: Reply) -> None:
    if response.status != 200:
        raise StreamFailed(_status(response, await _read_body(response)))
    reader = EventReader()
    async for piece in response.content.iter_any():
        now = time.perf_counter()
        for event in reader.feed(piece):
            reply.take(event, now)
        if reply.closed:
            # Let the body end, so that the server does not take us for a client that left.
            with suppress(aiohttp.ClientError, OSError):
                await asyncio.wait_for(_read_body(response), 0.1)
            break
    for event in reader.close():
        reply.take(event, time.perf_counter())
    if not reply.chunk_times:
        raise StreamFailed(f"The reply ({response.content_type}) held no completion chunk.")
    if not reply.finished:
        raise StreamFailed("The stream ended with neither a finish_reason nor [DONE].")


async def _read_body(response: aiohttp.ClientResponse) -> str:
    body = bytearray()
    async for piece in response.content.iter_any():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            break
    return body.decode(errors="replace")


def _status(response: aiohttp.ClientResponse, body: str) -> str:
    return f"HTTP {response.status}: {error_message(body).strip() or response.reason}"


def _explain(error: Exception, seconds: float) -> str:
    match error:
        case aiohttp.ConnectionTimeoutError():
            return f"No connection within {CONNECT_SECONDS} s."
        case TimeoutError():
            return f"No complete reply within {seconds:g} s."
        case aiohttp.ClientConnectorCertificateError():
            return "The server's TLS certificate is not trusted; --insecure skips that check."
        case aiohttp.ClientSSLError():
            return "The TLS handshake failed; the server may speak plain HTTP."
        case aiohttp.ClientConnectorError():
            # asyncio words every failure as "Connect call failed". Resolver codes are negative.
            code = error.errno or 0
            return f"Cannot connect: {os.strerror(code) if code > 0 else error.os_error}."
        case aiohttp.ClientResponseError():
            return "The reply is not valid HTTP."
        case aiohttp.ClientPayloadError() | aiohttp.ClientConnectionError() | OSError():
            return "The connection closed before the reply was complete."
    return f"The request could not be sent ({type(error).__name__})."


def _secret_pattern(headers: Mapping[str, Secret]) -> re.Pattern[str]:
    values = {secret.value.strip() for secret in headers.values()} - {""}
    values |= {value.split()[-1] for value in values}  # The token without its "Bearer".
    # A value as short as "1" is hidden only as a whole word, or it would spoil every message.
    patterns = [
        re.escape(value) if len(value) >= 8 else rf"(?<!\w){re.escape(value)}(?!\w)"
        for value in sorted(values, key=len, reverse=True)
    ]
    return re.compile("|".join(patterns) or "(?!)")
