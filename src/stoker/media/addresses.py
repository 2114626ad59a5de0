"""Where a client may send the server for an image. Nothing here opens a connection."""

import ipaddress
import re
from collections.abc import Iterable

from yarl import URL

from stoker.errors import UsageError

_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
# Not public, though some or all versions of Python say that they are.
_SPECIAL = (
    ipaddress.IPv4Network("192.0.0.0/24"),
    ipaddress.IPv4Network("192.88.99.0/24"),
    ipaddress.IPv4Network("168.63.129.16/32"),  # Azure's host agent.
    ipaddress.IPv6Network("2002::/16"),  # 6to4, a tunnel to any IPv4 address.
    ipaddress.IPv6Network("3fff::/20"),
)
_HOST = re.compile(r"[\w.:\[\]-]+")


def is_public(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    if isinstance(address, ipaddress.IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            address = ipaddress.IPv4Address(address.packed[-4:])
        elif address not in _GLOBAL_UNICAST:
            return False
    special = address.is_multicast or any(address in network for network in _SPECIAL)
    return address.is_global and not special


class Reach:
    """The hosts that the operator named, at any address; or else any host at a public address."""

    def __init__(self, domains: Iterable[str]) -> None:
        self._named = {_read_domain(domain) for domain in domains}

    def allows_host(self, url: URL) -> bool:
        host = _host(url)
        return not self._named or not self._named.isdisjoint([(host, None), (host, url.port)])

    def allows_address(self, address: str) -> bool:
        return bool(self._named) or is_public(address)


def _host(url: URL) -> str:
    return (url.raw_host or "").lower().removesuffix(".")


def _read_domain(text: str) -> tuple[str, int | None]:
    bare_ipv6 = text.count(":") > 1 and "[" not in text
    try:
        url = URL(f"//[{text}]" if bare_ipv6 else f"//{text}")
        if _HOST.fullmatch(text) and _host(url):
            return _host(url), url.explicit_port
    except ValueError:
        pass
    raise UsageError(
        f"--allowed-media-domains has {text!r}, which is no host.",
        "Name each one in full, as example.com or example.com:8443, with spaces between them.",
    )
