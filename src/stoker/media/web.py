"""Fetching from HTTP and HTTPS URLs, with every hop checked."""

import errno
import socket
from collections.abc import Callable
from functools import partial
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from stoker import __version__, system
from stoker.media.addresses import Reach
from stoker.media.failure import BadImage
from stoker.media.stalls import Stalls

MAX_REDIRECTS = 5
MAX_URL_CHARACTERS = 16384

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": f"stoker/{__version__}", "Accept-Encoding": "identity"}
_ALLOW = "The server's operator can allow it with --allowed-media-domains."


class Web:
    def __init__(self, reach: Reach) -> None:
        self._reach, self._resolver = reach, _Resolver()

    async def read(self, text: str, count: Callable[[int], None]) -> bytes:
        """`count` hears of each piece before it is kept, and raises to stop."""
        url = _parse(text)
        for _ in range(MAX_REDIRECTS + 1):
            found = await self._get(url, count)
            if isinstance(found, bytes):
                return found
            url = found
        raise BadImage(f"redirects more than {MAX_REDIRECTS} times.")

    async def _get(self, url: URL, count: Callable[[int], None]) -> bytes | URL:
        # Errors name only the host, since the rest of a URL may be a secret.
        host, refused = (url.raw_host or "")[:255], False
        if not self._reach.allows_host(url):
            raise BadImage(f"leads to {host}, which is not an allowed host. {_ALLOW}")

        def open_socket(target: aiohttp.AddrInfoType) -> socket.socket:
            # Here, and not at a look-up of our own: a name can resolve differently each time.
            nonlocal refused
            if not self._reach.allows_address(str(target[4][0])):
                refused = True
                raise PermissionError("not a public address")
            opened = socket.socket(*target[:3])
            if system.is_reserved(opened.fileno()):
                opened.close()
                raise OSError(errno.EMFILE, "Too many open files")
            return opened

        # A session for each hop, so that clients share no cookie and wait for no pool.
        connector = aiohttp.TCPConnector(
            resolver=self._resolver, use_dns_cache=False, socket_factory=open_socket
        )
        try:
            async with (
                aiohttp.ClientSession(connector=connector, auto_decompress=False) as session,
                session.get(url, headers=_HEADERS, allow_redirects=False) as response,
            ):
                if response.status in _REDIRECTS and "Location" in response.headers:
                    return _parse(response.headers["Location"], base=str(url))
                if response.status != 200:
                    raise BadImage(f"cannot be fetched: {host} answered {response.status}.")
                body = bytearray()
                async for piece in response.content.iter_any():
                    count(len(piece))
                    body += piece
                return bytes(body)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if system.is_out_of_files(error):
                raise
            if refused:
                raise BadImage(f"leads to {host}, whose address is not public. {_ALLOW}") from None
            raise BadImage(f"cannot be fetched: {host} {_what_failed(error)}.") from None


def _parse(text: str, base: str = "") -> URL:
    if len(text) > MAX_URL_CHARACTERS:
        raise BadImage(f"leads to a URL of more than {MAX_URL_CHARACTERS:,} characters.")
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
    raise BadImage("leads to a URL that is not valid HTTP or HTTPS.")


def _what_failed(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "has a certificate that cannot be verified"
    if isinstance(error, aiohttp.ClientConnectorDNSError | ValueError):
        return "is not a known host"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "takes no connection"
    return "sent a broken or unfinished reply"


class _Resolver(AbstractResolver):
    """The loop's own has a few threads, which one slow name server would fill."""

    def __init__(self) -> None:
        self._stalls = Stalls("names")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        look_up = partial(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            ResolveResult(
                hostname=host, host=str(address[0]), port=port, family=kind, proto=0, flags=flags
            )
            for kind, _, _, _, address in await self._stalls.call(look_up)
        ]

    async def close(self) -> None:
        pass
