"""Fetches http: and https: URLs, and checks every redirect against the URL policy."""

import errno
import socket
from collections.abc import Callable
from functools import partial
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from stoker import __version__, system
from stoker.multimodal.fetch.detached_threads import DetachedThreads
from stoker.multimodal.fetch.url_policy import UrlPolicy
from stoker.multimodal.inputs import InvalidImage

MAX_REDIRECTS = 5
MAX_URL_CHARACTERS = 16384

_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": f"stoker/{__version__}", "Accept-Encoding": "identity"}
_ALLOW_HINT = "The server's operator can allow it with --allowed-media-domains."


class HttpFetcher:
    """An HTTP client for URLs that a request supplies, guarded against SSRF."""

    def __init__(self, policy: UrlPolicy) -> None:
        self._policy = policy
        self._resolver = _Resolver()

    async def fetch(self, text: str, on_bytes: Callable[[int], None]) -> bytes:
        """Fetch a URL. `on_bytes` is called before each chunk is kept, and raises to stop it."""
        url = _parse_url(text)
        for _ in range(MAX_REDIRECTS + 1):
            result = await self._get(url, on_bytes)
            if isinstance(result, bytes):
                return result
            url = result
        raise InvalidImage(f"redirects more than {MAX_REDIRECTS} times.")

    async def _get(self, url: URL, on_bytes: Callable[[int], None]) -> bytes | URL:
        """Make one request. Return its body, or the URL to which it redirects."""
        # Errors name only the host, since the rest of a URL may be a secret.
        host = (url.raw_host or "")[:255]
        is_refused = False
        if not self._policy.allows_host(url):
            raise InvalidImage(f"leads to {host}, which is not an allowed host. {_ALLOW_HINT}")

        def open_socket(target: aiohttp.AddrInfoType) -> socket.socket:
            # The address is checked as it is used, since a name can resolve differently each time.
            nonlocal is_refused
            if not self._policy.allows_address(str(target[4][0])):
                is_refused = True
                raise PermissionError("not a public address")
            sock = socket.socket(*target[:3])
            if system.is_reserved_fd(sock.fileno()):
                sock.close()
                raise OSError(errno.EMFILE, "Too many open files")
            return sock

        # A session for each hop, so that clients share no cookie and wait for no pool.
        connector = aiohttp.TCPConnector(
            resolver=self._resolver, use_dns_cache=False, socket_factory=open_socket
        )
        try:
            async with (
                aiohttp.ClientSession(connector=connector, auto_decompress=False) as session,
                session.get(url, headers=_HEADERS, allow_redirects=False) as response,
            ):
                if response.status in _REDIRECT_STATUSES and "Location" in response.headers:
                    return _parse_url(response.headers["Location"], base=str(url))
                if response.status != 200:
                    raise InvalidImage(f"cannot be fetched: {host} answered {response.status}.")
                body = bytearray()
                async for chunk in response.content.iter_any():
                    on_bytes(len(chunk))
                    body += chunk
                return bytes(body)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if system.is_out_of_files(error):
                raise
            if is_refused:
                raise InvalidImage(
                    f"leads to {host}, whose address is not public. {_ALLOW_HINT}"
                ) from None
            raise InvalidImage(f"cannot be fetched: {host} {_describe_failure(error)}.") from None


def _parse_url(text: str, base: str = "") -> URL:
    """Parse an HTTP(S) URL, which for a redirect may be relative to `base`."""
    if len(text) > MAX_URL_CHARACTERS:
        raise InvalidImage(f"leads to a URL of more than {MAX_URL_CHARACTERS:,} characters.")
    try:
        parts = urlsplit(urljoin(base, text))
        origin = URL(f"{parts.scheme}://{parts.netloc}")
        if origin.scheme in ("http", "https") and origin.raw_host:
            # A signed URL must be sent as it was spelled, so existing escapes stay.
            rest = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            rest = quote(rest, safe="%/?:@!$&'()*+,;=[]", errors="surrogateescape")
            return URL(f"{origin}{rest}", encoded=True)
    except ValueError:
        pass
    raise InvalidImage("leads to a URL that is not valid HTTP or HTTPS.")


def _describe_failure(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "has a certificate that cannot be verified"
    if isinstance(error, aiohttp.ClientConnectorDNSError | ValueError):
        return "is not a known host"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "accepts no connection"
    return "sent a broken or unfinished reply"


class _Resolver(AbstractResolver):
    """Resolves each host on its own thread.

    The event loop's resolver has only a few threads, which one slow name server would fill.
    """

    def __init__(self) -> None:
        self._threads = DetachedThreads("names")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        look_up = partial(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            ResolveResult(
                hostname=host,
                host=str(address[0]),
                port=port,
                family=address_family,
                proto=0,
                flags=flags,
            )
            for address_family, _, _, _, address in await self._threads.call(look_up)
        ]

    async def close(self) -> None:
        pass
