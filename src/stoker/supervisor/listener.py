"""The server's one listening socket, bound before anything slow happens."""

import errno
import ipaddress
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stoker.config import HttpConfig
from stoker.errors import StokerError

BACKLOG = 4096


@contextmanager
def listen(http: HttpConfig) -> Iterator[socket.socket]:
    """Bind the TCP port or the Unix socket, or raise a StokerError that says what to change."""
    try:
        listener = _listen_unix(http.uds) if http.uds else listen_tcp(http.host, http.port)
    except (OSError, UnicodeError) as error:
        where = http.uds or f"{http.host}:{http.port}"
        flag = "--uds" if http.uds else "--port"
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StokerError(
                f"{where} is already in use.", f"Stop what holds it, or choose another {flag}."
            ) from None
        reason = getattr(error, "strerror", None) or error
        raise StokerError(
            f"Cannot listen on {where}: {reason}.",
            "Check --uds." if http.uds else "Check --host and --port.",
        ) from None
    try:
        with listener:
            yield listener
    finally:
        if http.uds:
            with suppress(OSError):
                _remove_if_unused(http.uds)  # The next server may already listen there.


def is_local(listener: socket.socket) -> bool:
    """Whether only this machine can connect."""
    if listener.family == socket.AF_UNIX:
        return True
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def describe_address(listener: socket.socket, http: HttpConfig) -> str:
    """The server's URL for the log, with a hint if only this machine can reach it."""
    if http.uds:
        return f"unix:{http.uds}"
    host, port = listener.getsockname()[:2]
    scheme = "https" if http.tls else "http"
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    if is_local(listener):
        return f"{url} (this machine only; --host 0.0.0.0 opens it to others)"
    return url


def listen_tcp(host: str, port: int) -> socket.socket:
    found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    # For a name with both kinds of address, IPv4 is the one that every client reaches.
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    is_dual = address[0] == "::" and socket.has_dualstack_ipv6()
    return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=is_dual)


def _listen_unix(path: str) -> socket.socket:
    _remove_if_unused(path)  # A killed server leaves its socket file behind.
    return socket.create_server(path, family=socket.AF_UNIX, backlog=BACKLOG)


def _remove_if_unused(path: str) -> None:
    """Remove a socket file that refuses connections."""
    with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        if stat.S_ISSOCK(os.stat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)
