"""The page at `/`: the files of this folder, served as they are."""

import html
from functools import partial
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from stoker.api.service import Service

_FOLDER = Path(__file__).parent
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# With trusted types required and none allowed, no script can turn a string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


async def _index(service: Service, request: Request) -> Response:
    text = (_FOLDER / "index.html").read_text("utf-8")
    if root := service.config.http.root_path.strip("/"):
        # A relative address would miss from /root, where the last slash is left out.
        text = text.replace('"page/', f'"/{html.escape(root)}/page/')
    return Response(text, headers=_HEADERS, media_type="text/html")


async def _file(path: Path, service: Service, request: Request) -> Response:
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])


ROUTES = {"/": {"GET": _index}} | {
    f"/page/{path.name}": {"GET": partial(_file, path)}
    for path in sorted(_FOLDER.iterdir())
    if path.suffix in _TYPES
}
