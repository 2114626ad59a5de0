"""What happens around every route. Plain ASGI, so that disconnects reach the routes."""

import hashlib
import hmac
import ipaddress
from collections.abc import Callable, Collection, Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.api import access_log
from stoker.api.wire import Json, as_request_error, error_response, json_response, release_frames
from stoker.config import HttpConfig, Secret
from stoker.engine import checks
from stoker.engine.tenant import current_tenant, tenants_by_key
from stoker.errors import Forbidden, RequestError, Unauthorized

_ALL_INTERFACES = ("", "0.0.0.0", "::")


def require_key(app: ASGIApp, keys: Sequence[Secret], open_paths: Collection[str]) -> ASGIApp:
    """Refuses a request without a known key, and gives the others their tenant."""
    # Digests, so that the comparison does not reveal a key's length either.
    tenants = {
        hashlib.sha256(key.value.encode()).digest(): tenant
        for key, tenant in tenants_by_key(keys).items()
    }

    def tenant_of(headers: Headers) -> str | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        for key in (bearer, headers.get("x-api-key", "")):
            digest = hashlib.sha256(key.encode("latin-1")).digest()
            found = [name for known, name in tenants.items() if hmac.compare_digest(digest, known)]
            if found:
                return found[0]
        return None

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if (scope["path"].rstrip("/") or "/") in open_paths:
            await app(scope, receive, send)
        elif (tenant := tenant_of(Headers(scope=scope))) is not None:
            current_tenant.set(tenant)
            await app(scope, receive, send)
        else:
            access_log.outcome().error = Unauthorized("The API key is missing or unknown.")
            refusal = json_response({"error": "Unauthorized"}, Unauthorized.status)
            refusal.headers["www-authenticate"] = "Bearer"
            await refusal(scope, receive, send)

    return guarded


def refuse_rebinding(app: ASGIApp, http: HttpConfig) -> ASGIApp:
    """Guards a keyless server on loopback against DNS rebinding.

    A web page can point its own name at 127.0.0.1, and the browser then lets it call the server.
    Such a request has that name as its Host, and an Origin. A reverse proxy's has no Origin.
    """
    if http.api_keys or http.uds or http.host in _ALL_INTERFACES or "*" in http.cors.origins:
        return app

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin, host = headers.get("origin"), headers.get("host", "")
        if origin is not None and origin not in http.cors.origins:
            on_loopback = ipaddress.ip_address(scope["server"][0]).is_loopback
            if on_loopback and not _names_this_machine(host, http.host):
                raise Forbidden(
                    f"A web page at {checks.shown(origin)} called this server by the name "
                    f"{checks.shown(host)}, and the server has no API key.",
                    "If the page is yours, add its origin to --allowed-origins, or set --api-key.",
                )
        await app(scope, receive, send)

    return guarded


def _names_this_machine(host: str, own_name: str) -> bool:
    """Whether a Host header is one that no stranger's DNS can answer for."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        if name not in ("localhost", own_name.lower()) and not name.endswith(".localhost"):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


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
        except ClientDisconnect as error:
            release_frames(error)
        except Exception as error:
            known = access_log.outcome().error = as_request_error(error)
            release_frames(error)
            await error_response(known, body(scope["path"], known))(scope, receive, send)

    return answering
