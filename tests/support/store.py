"""A store on threads of the test's own process, behind real sockets."""

import socket
import threading
import time

from stoker.config import StoreConfig
from stoker.messages import StoreReport
from stoker.store.session import Session
from stoker.store.tiers import Tiers
from tests.support import inline


def soon(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def entries(folder):
    return sorted(folder.glob("stoker-kv-v1/??/*.kv"))


class Store:
    def __init__(self, *folders, **settings):
        self.settings = StoreConfig(directories=tuple(map(str, folders)), **settings)
        self.tiers = Tiers(StoreReport())
        self.tiers.open(self.settings, spare=1 << 40)
        self._ends, self._sessions, self._closed = [], [], threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()
        soon(lambda: all(tier.state != "starting" for tier in self.tiers.report.tiers))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.flush()
        finally:
            self._closed.set()

    @property
    def report(self):
        """Of its last tier."""
        return self.tiers.report.tiers[-1]

    def replica(self, folder, **options):
        near, far = socket.socketpair()
        self._sessions.append(Session(far, self.tiers))
        replica = inline.load_replica(folder, store=self.settings, connection=near, **options)
        self._ends.append((near, replica.offload._transfers.client))
        return replica

    def flush(self):
        """Disconnects its replicas, and waits until all that they sent is written."""
        for connection, client in self._ends:
            soon(lambda client=client: client._sent == client._posted)
            connection.shutdown(socket.SHUT_WR)
        self._ends = []
        soon(lambda: not any(session.open for session in self._sessions))
        soon(lambda: not any(disk.writing for disk in self.tiers.disks))

    def _watch(self):
        while True:
            for disk in self.tiers.disks:
                disk.watch()
            if self._closed.wait(0.01):
                return
