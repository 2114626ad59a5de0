"""Memory in front of striped directories, as one."""

import logging
from concurrent.futures import Future

from stoker.config import StoreConfig
from stoker.logs import size
from stoker.messages import StoreReport, TierReport
from stoker.store.disk import Disk
from stoker.store.line import Bytes
from stoker.store.memory import Memory
from stoker.store.tier import Tier, at_once

log = logging.getLogger(__name__)

UNWRITTEN_BYTES = 256 << 20


class Tiers:
    """Empty until it is opened."""

    def __init__(self, report: StoreReport) -> None:
        self.report = report
        self.disks: list[Disk] = []
        self._memory: Memory | None = None

    def open(self, settings: StoreConfig, spare: int) -> None:
        earlier = {tier.name: tier for tier in self.report.tiers}
        capacity, paths = min(settings.memory, spare), settings.directories
        if capacity < settings.memory:
            asked = size(settings.memory)
            text = "The KV store's memory is capped at %s of the %s asked: the plan leaves no more."
            log.warning(text, size(capacity), asked)
        if capacity:
            self._memory = Memory(capacity, earlier.get("memory") or TierReport("memory"))
        self.disks = [
            Disk(
                earlier.get(path) or TierReport(path),
                settings.capacity and settings.capacity // len(paths),
                settings.direct,
                UNWRITTEN_BYTES // len(paths),
            )
            for path in paths
        ]
        self.report.tiers = [tier.report for tier in (self._memory, *self.disks) if tier]
        places = [
            f"{size(tier.capacity) if tier.capacity else 'any amount'} in {tier.name}"
            for tier in self.report.tiers
        ]
        log.info("The KV store keeps %s.", ", ".join(places) or "nothing")

    def has(self, name: bytes) -> Future[bool]:
        for tier in (homes := self._homes(name))[:-1]:
            if (found := tier.has(name)).result():
                return found
        return homes[-1].has(name) if homes else at_once(False)

    def read(self, name: bytes, count: int) -> Future[Bytes | None]:
        if not (homes := self._homes(name)):
            return at_once(None)
        found = homes[0].read(name, count)
        if homes[1:] and found.result() is None:
            found = homes[1].read(name, count)

            def keep(done: Future[Bytes | None]) -> None:
                if not done.cancelled() and (payload := done.result()) is not None:
                    homes[0].write(name, payload)

            found.add_done_callback(keep)
        return found

    def write(self, name: bytes, payload: Bytes) -> None:
        for tier in self._homes(name):
            tier.write(name, payload)

    def touch(self, name: bytes) -> Future[bool]:
        """False if the tier that would keep it longest lacks it."""
        return [at_once(True), *(tier.touch(name) for tier in self._homes(name))][-1]

    def remove(self, name: bytes) -> None:
        for tier in self._homes(name):
            tier.remove(name)

    def _homes(self, name: bytes) -> list[Tier]:
        """Only the last can keep a caller waiting."""
        homes: list[Tier] = [self._memory] if self._memory else []
        if disks := self.disks:
            homes.append(disks[int.from_bytes(name[-4:]) % len(disks)])
        return homes
