"""Serves the web page at `/`, a way to try the model and a dashboard, from this directory."""

import html
from functools import partial
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from stoker.api.context import ServingContext

_DIRECTORY = Path(__file__).parent
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# With trusted types required and none allowed, no script can turn a string into markup.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _CONTENT_SECURITY_POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


async def get_index(context: ServingContext, request: Request) -> Response:
    text = (_DIRECTORY / "index.html").read_text("utf-8")
    if root := context.config.http.root_path.strip("/"):
        # A relative URL would resolve wrongly from /ROOT, which has no trailing slash.
        text = text.replace('"page/', f'"/{html.escape(root)}/page/')
    return Response(text, headers=_HEADERS, media_type="text/html")


async def _get_file(path: Path, context: ServingContext, request: Request) -> Response:
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])


# The handler for each of the page's files, by its URL path.
FILE_HANDLERS = {
    f"/page/{path.name}": partial(_get_file, path)
    for path in sorted(_DIRECTORY.iterdir())
    if path.suffix in _MEDIA_TYPES
}
