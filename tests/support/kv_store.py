"""A KV store that runs on threads of the test's own process, behind real sockets."""

import socket
import threading
import time
from typing import Self

from stoker.config import KVStoreConfig
from stoker.ipc.store_messages import StoreReport, TierReport
from stoker.kv_store.session import Session
from stoker.kv_store.tiers import TieredStore
from stoker.worker.engine_core import EngineCore
from tests.support import in_process


def poll_until(condition, seconds=30):
    """Wait for a condition that is cheap to check, polling more often than `wait_until`."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def entry_files(directory):
    return sorted(directory.glob("stoker-kv-v1/??/*.kv"))


class InProcessStore:
    """A KV store with a memory tier, a tier for each of `directories`, or both."""

    def __init__(self, *directories, memory_bytes=0, capacity_bytes=None, direct_io=None):
        self.config = KVStoreConfig(
            directories=tuple(map(str, directories)),
            memory_bytes=memory_bytes,
            capacity_bytes=capacity_bytes,
            direct_io=direct_io,
        )
        self.tiers = TieredStore(StoreReport())
        self.tiers.open(self.config, available_bytes=1 << 40)
        self._clients = []
        self._sessions = []
        self._closed = threading.Event()
        threading.Thread(target=self._check_health, daemon=True).start()
        poll_until(lambda: all(tier.state != "starting" for tier in self.tiers.report.tiers))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_):
        try:
            self.flush()
        finally:
            self._closed.set()

    @property
    def report(self) -> TierReport:
        """The report of its last tier."""
        return self.tiers.report.tiers[-1]

    def load_engine_core(self, model_dir, **options) -> EngineCore:
        """Load an engine core in this process, connected to the store."""
        rank_end, store_end = socket.socketpair()
        self._sessions.append(Session(store_end, self.tiers))
        core = in_process.load_engine_core(
            model_dir, store=self.config, connection=rank_end, **options
        )
        self._clients.append((rank_end, core.kv_connector._worker.client))
        return core

    def flush(self):
        """Disconnect its engine cores, and wait until all that they sent is written."""
        for connection, client in self._clients:
            poll_until(lambda client=client: client._outbox_bytes == 0)
            connection.shutdown(socket.SHUT_WR)
        self._clients = []
        poll_until(lambda: not any(session.is_open for session in self._sessions))
        self.wait_for_writes()

    def wait_for_writes(self):
        poll_until(lambda: not any(disk.is_writing for disk in self.tiers.disks))

    def _check_health(self):
        while True:
            for disk in self.tiers.disks:
                disk.check_health()
            if self._closed.wait(0.01):
                return
