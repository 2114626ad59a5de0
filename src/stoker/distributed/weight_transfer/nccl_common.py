"""Opens a trainer's connection to the server that will receive its weights."""

import socket
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import msgspec

from stoker.errors import ExplainsMissingAttributes, StokerError
from stoker.ipc.weight_stream import GREETING, LENGTH, split_tensor

ACCEPT_SECONDS = 300


class WeightSender(ExplainsMissingAttributes):
    """The trainer's end of the weight stream, where vLLM has an NCCL communicator."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.destroy = weakref.finalize(self, connection.close)
        self.group = SimpleNamespace(store=None)  # TRL clears this before it drops the sender.

    def send_tensors(self, tensors: Iterable[tuple[str, Any]]) -> None:
        """Send the tensors of one call of `update_weights`, which must be running meanwhile."""
        try:
            for name, tensor in tensors:
                header, data = split_tensor(name, tensor)
                encoded = msgspec.json.encode(header)
                self._send(LENGTH.pack(len(encoded)) + encoded)
                self._send(data)
            self._send(LENGTH.pack(0))
        except BaseException:
            self.destroy()  # The server then fails the update, and does not wait for the rest.
            raise

    def _send(self, data: bytes | memoryview) -> None:
        # A server that refuses an update hangs up. Its reply to `update_weights` says why, and an
        # error from here would hide that.
        with suppress(ConnectionError):
            self._connection.sendall(data)


def trainer_init(init_info: Any) -> WeightSender:
    """Listen until the server connects, which `init_weight_transfer_engine` makes it do."""
    info = init_info if isinstance(init_info, Mapping) else vars(init_info)
    host, port = info["master_address"], info["master_port"]
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as listener:
        listener.settimeout(ACCEPT_SECONDS)
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            raise StokerError(
                f"No server connected to {host} port {port} within {ACCEPT_SECONDS} s.",
                "See the server's log. VLLM_HOST_IP sets the address that it is told.",
            ) from None
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(GREETING)
    return WeightSender(connection)
