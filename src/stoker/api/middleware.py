"""What happens around every route. Plain ASGI, so that disconnects reach the routes."""

import hashlib
import hmac
import logging
import time
import uuid
from collections.abc import Callable, Collection

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.api.wire import Json, as_request_error, error_response, json_response
from stoker.config import Config, Secret
from stoker.engine.metrics import arrival
from stoker.errors import RequestError
from stoker.logs import printable

access_log = logging.getLogger("stoker.access")

CLIENT_LEFT = 499  # As nginx logs it.


def require_key(app: ASGIApp, keys: Collection[Secret], open_paths: Collection[str]) -> ASGIApp:
    # Digests, so that the comparison does not reveal a key's length either.
    digests = [hashlib.sha256(key.value.encode()).digest() for key in keys]

    def known(key: str) -> bool:
        digest = hashlib.sha256(key.encode("latin-1")).digest()
        return sum(hmac.compare_digest(digest, each) for each in digests) > 0

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token.strip() * (scheme.lower() == "bearer"), headers.get("x-api-key", "")]
        if (scope["path"].rstrip("/") or "/") in open_paths or any(map(known, offered)):
            await app(scope, receive, send)
        else:
            refusal = json_response({"error": "Unauthorized"}, 401)
            refusal.headers["www-authenticate"] = "Bearer"
            await refusal(scope, receive, send)

    return guarded


def under_root(app: ASGIApp, root: str, paths: Collection[str]) -> ASGIApp:
    """Serve with or without the prefix, since some proxies strip it and some do not."""
    prefix = f"/{root.strip('/')}"

    async def stripped(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in paths and f"{scope['path']}/".startswith(f"{prefix}/"):
            scope = {**scope, "path": scope["path"].removeprefix(prefix) or "/"}
        await app(scope, receive, send)

    return stripped


def answer_errors(app: ASGIApp, body: Callable[[str, RequestError], Json]) -> ASGIApp:
    async def answering(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            known = as_request_error(error)
            await error_response(known, body(scope["path"], known))(scope, receive, send)

    return answering


def observe(app: ASGIApp, config: Config, count: Callable[[Scope, int, float], None]) -> ASGIApp:
    """The access log, X-Request-Id, and each request's status and seconds for `count`."""

    async def observed(scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), CLIENT_LEFT
        arrival.set(began)

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if config.http.request_id_headers:
                    name = dict(scope["headers"]).get(b"x-request-id") or uuid.uuid4().hex.encode()
                    message["headers"] = [*message["headers"], (b"x-request-id", name)]
            await send(message)

        await app(scope, receive, sending)
        seconds = time.monotonic() - began
        count(scope, status, seconds)
        if config.log.access and scope["path"] not in config.log.access_skips:
            # Without the query, where people put keys.
            client, path = (scope.get("client") or ["-"])[0], printable(scope["path"][:200])
            access_log.info('%s "%s %s" %d %.2f s', client, scope["method"], path, status, seconds)

    return observed
