"""Opens the publisher's ZeroMQ sockets."""

import errno
import os
import socket
import stat
from contextlib import suppress

import zmq

from stoker.config import ZmqEndpoint
from stoker.errors import StokerError

# A peer that takes no byte for this long is disconnected, which frees what is queued for it.
PEER_TIMEOUT_SECONDS = 30
MAX_REQUEST_BYTES = 4096  # A peer sends only a topic or a sequence number.

Socket = zmq.Socket[bytes]


def open_socket(kind: zmq.SocketType, endpoint: ZmqEndpoint, max_queued: int) -> Socket:
    """Bind or connect a socket that drops a peer's messages past `max_queued`, and never blocks."""
    opened: Socket = zmq.Context.instance().socket(kind)
    opened.setsockopt(zmq.SNDHWM, max_queued)
    opened.setsockopt(zmq.MAXMSGSIZE, MAX_REQUEST_BYTES)
    opened.setsockopt(zmq.TCP_MAXRT, 1000 * PEER_TIMEOUT_SECONDS)
    opened.setsockopt(zmq.TCP_KEEPALIVE, 1)
    opened.setsockopt(zmq.IMMEDIATE, 1)  # Nothing is queued for a peer that is not connected.
    opened.setsockopt(zmq.IPV6, "[" in endpoint.address)
    if kind == zmq.XPUB:
        opened.setsockopt(zmq.XPUB_VERBOSE, 1)  # Report every subscription, not only the first.
    try:
        if endpoint.binds:
            _check_path_is_free(endpoint.address)
            opened.bind(endpoint.address)
        else:
            opened.connect(endpoint.address)
    except (zmq.ZMQError, OSError) as error:
        raise _explain(endpoint, error.errno or 0) from None
    return opened


def actual_endpoint(opened: Socket, endpoint: ZmqEndpoint) -> ZmqEndpoint:
    """The endpoint, with the port that the system chose if it was left open."""
    if not endpoint.binds:
        return endpoint
    return ZmqEndpoint(opened.getsockopt_string(zmq.LAST_ENDPOINT), binds=True)


def _check_path_is_free(address: str) -> None:
    """ZeroMQ deletes what it finds at an ipc:// path, so allow only a socket that nobody serves."""
    scheme, _, path = address.partition("://")
    if scheme == "ipc":
        with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            is_socket = stat.S_ISSOCK(os.stat(path).st_mode)
            if not is_socket or probe.connect_ex(path) != errno.ECONNREFUSED:
                raise OSError(errno.EADDRINUSE, path)


def _explain(endpoint: ZmqEndpoint, error_number: int) -> StokerError:
    if error_number == errno.EADDRINUSE:
        return StokerError(
            f"{endpoint.address} is already in use, so KV cache events cannot be served there.",
            "Stop what holds it, or choose another address in --kv-events-config.",
        )
    verb = "bind" if endpoint.binds else "connect to"
    return StokerError(
        f"Cannot {verb} {endpoint.address} for KV cache events: {zmq.strerror(error_number)}.",
        "Check --kv-events-config. To bind, name *, or an IP address of this machine.",
    )
