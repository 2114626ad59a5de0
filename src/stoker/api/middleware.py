"""Middleware for API keys, DNS rebinding, --root-path and errors.

It is plain ASGI, so that a client's disconnect reaches the handlers.
"""

import ipaddress
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker import checks
from stoker.api import access_log
from stoker.api.wire import Json, as_request_error, error_response, json_response, release_frames
from stoker.config import HttpConfig
from stoker.engine.tenant import Tenants, current_tenant
from stoker.errors import Forbidden, RequestError, Unauthorized

_ALL_INTERFACES = ("", "0.0.0.0", "::")


def normalize_path(path: str) -> str:
    """Remove trailing slashes, which do not matter to routing."""
    return path.rstrip("/") or "/"


def require_key(app: ASGIApp, tenants: Tenants, open_paths: Collection[str]) -> ASGIApp:
    """Wrap `app` to refuse a request without a valid API key, and to set the others' tenant."""

    def find_tenant(headers: Headers) -> str | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        for key in (bearer, headers.get("x-api-key", "")):
            if (tenant := tenants.find(key.encode("latin-1"))) is not None:
                return tenant
        return None

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if normalize_path(scope["path"]) in open_paths:
            await app(scope, receive, send)
        elif (tenant := find_tenant(Headers(scope=scope))) is not None:
            current_tenant.set(tenant)
            await app(scope, receive, send)
        else:
            access_log.current_record().error = Unauthorized("The API key is missing or unknown.")
            refusal = json_response({"error": "Unauthorized"}, Unauthorized.status)
            refusal.headers["www-authenticate"] = "Bearer"
            await refusal(scope, receive, send)

    return guarded


def refuse_dns_rebinding(app: ASGIApp, http: HttpConfig) -> ASGIApp:
    """Wrap `app` to guard a keyless server on loopback against DNS rebinding.

    A web page can point its own name at 127.0.0.1, and the browser then lets it call the server.
    Such a request has that name as its Host, and an Origin. A reverse proxy's has no Origin.
    """
    if (
        http.api_keys
        or http.uds
        or http.host in _ALL_INTERFACES
        or "*" in http.cors.allowed_origins
    ):
        return app

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        host = headers.get("host", "")
        if origin is not None and origin not in http.cors.allowed_origins:
            on_loopback = ipaddress.ip_address(scope["server"][0]).is_loopback
            if on_loopback and not _is_local_host(host, http.host):
                raise Forbidden(
                    f"A web page at {checks.short_repr(origin)} called this server by the name "
                    f"{checks.short_repr(host)}, and the server has no API key.",
                    "If the page is yours, add its origin to --allowed-origins, or set --api-key.",
                )
        await app(scope, receive, send)

    return guarded


def _is_local_host(host: str, own_name: str) -> bool:
    """Whether a Host header is an address or a name that a third party's DNS cannot control."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        if name not in ("localhost", own_name.lower()) and not name.endswith(".localhost"):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def strip_root_path(app: ASGIApp, root: str, paths: Collection[str]) -> ASGIApp:
    """Wrap `app` to serve with or without the prefix, since only some proxies strip it."""
    prefix = f"/{root.strip('/')}"

    async def stripped(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in paths and f"{scope['path']}/".startswith(f"{prefix}/"):
            scope = {**scope, "path": scope["path"].removeprefix(prefix) or "/"}
        await app(scope, receive, send)

    return stripped


def handle_errors(app: ASGIApp, error_body: Callable[[str, RequestError], Json]) -> ASGIApp:
    """Wrap `app` to answer an exception with the JSON that `error_body` makes for its path."""

    async def handled(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except ClientDisconnect as error:
            release_frames(error)
        except Exception as error:
            known = access_log.current_record().error = as_request_error(error)
            release_frames(error)
            await error_response(known, error_body(scope["path"], known))(scope, receive, send)

    return handled
