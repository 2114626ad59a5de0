"""The routes that say how the server is doing."""

from starlette.requests import Request
from starlette.responses import Response

from stoker import __version__
from stoker.api import page
from stoker.api.prometheus import CONTENT_TYPE
from stoker.api.service import Service
from stoker.api.status import status
from stoker.api.wire import json_response


async def _health(service: Service, request: Request) -> Response:
    return Response(status_code=200 if service.engine.healthy else 503)


async def _ready(service: Service, request: Request) -> Response:
    return Response(status_code=200 if service.engine.ready else 503)


async def _version(service: Service, request: Request) -> Response:
    return json_response({"version": __version__})


async def _metrics(service: Service, request: Request) -> Response:
    return Response(await request.state.exporter.render(), media_type=CONTENT_TYPE)


async def _load(service: Service, request: Request) -> Response:
    return json_response({"server_load": service.engine.live})


async def _status(service: Service, request: Request) -> Response:
    response = json_response(status(service.config, service.engine))
    response.headers["cache-control"] = "no-store"
    return response


OPEN_ROUTES = {
    "/health": {"GET": _health},
    "/ready": {"GET": _ready},
    "/ping": {"GET": _health, "POST": _health},
    "/version": {"GET": _version},
    "/metrics": {"GET": _metrics},
    **page.ROUTES,
}
ROUTES = OPEN_ROUTES | {"/load": {"GET": _load}, "/status": {"GET": _status}}
