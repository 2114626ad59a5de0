"""Decides which hosts and addresses an image URL may reach. Nothing here opens a connection."""

import ipaddress
import re
from collections.abc import Iterable

from yarl import URL

from stoker.errors import UsageError

_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
# Not public, though some or all versions of Python say that they are.
_SPECIAL_NETWORKS = (
    ipaddress.IPv4Network("192.0.0.0/24"),
    ipaddress.IPv4Network("192.88.99.0/24"),
    ipaddress.IPv4Network("168.63.129.16/32"),  # Azure's host agent.
    ipaddress.IPv6Network("2002::/16"),  # 6to4, a tunnel to any IPv4 address.
    ipaddress.IPv6Network("3fff::/20"),
)
_HOST = re.compile(r"[\w.:\[\]-]+")


def is_public(text: str) -> bool:
    """Whether an IP address is on the public internet, and not private, local or reserved."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    if isinstance(address, ipaddress.IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            address = ipaddress.IPv4Address(address.packed[-4:])
        elif address not in _GLOBAL_UNICAST:
            return False
    is_special = address.is_multicast or any(address in network for network in _SPECIAL_NETWORKS)
    return address.is_global and not is_special


class UrlPolicy:
    """Allows the hosts in --allowed-media-domains, at any address.

    Without that flag, it allows any host, but only at a public address.
    """

    def __init__(self, domains: Iterable[str]) -> None:
        self._allowed_hosts = {_parse_domain(domain) for domain in domains}

    def allows_host(self, url: URL) -> bool:
        host = _normalized_host(url)
        return not self._allowed_hosts or not self._allowed_hosts.isdisjoint(
            [(host, None), (host, url.port)]
        )

    def allows_address(self, address: str) -> bool:
        return bool(self._allowed_hosts) or is_public(address)


def _normalized_host(url: URL) -> str:
    return (url.raw_host or "").lower().removesuffix(".")


def _parse_domain(text: str) -> tuple[str, int | None]:
    """Parse an entry of --allowed-media-domains into its host and optional port."""
    is_bare_ipv6 = text.count(":") > 1 and "[" not in text
    try:
        url = URL(f"//[{text}]" if is_bare_ipv6 else f"//{text}")
        if _HOST.fullmatch(text) and _normalized_host(url):
            return _normalized_host(url), url.explicit_port
    except ValueError:
        pass
    raise UsageError(
        f"--allowed-media-domains has {text!r}, which is not a host.",
        "Name each one in full, as example.com or example.com:8443, with spaces between them.",
    )
