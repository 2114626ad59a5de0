"""Keeps the store's process running. Nothing waits for it, and no failure of its is fatal."""

import logging
import time

from msgspec import structs

from stoker import logs, system
from stoker.config import Config, ModelConfig, StoreConfig
from stoker.control import Note, OpenStore, Settled, Start, Wire
from stoker.messages import MemoryPlan, StoreReport
from stoker.supervisor.crew import Crew
from stoker.supervisor.processes import Process
from stoker.supervisor.sites import Sites

log = logging.getLogger(__name__)

SPARE_SHARE = 0.8  # Of the memory that the plan leaves. The rest is for bytes on their way.
SETTLED_SECONDS = 60
MOST_REST_SECONDS = 60
FLUSH_SECONDS = 1


class Keeper:
    def __init__(self, config: Config, settings: StoreConfig, sites: Sites) -> None:
        self.process: Process | None = None
        self.report = StoreReport(up=False)
        self._config, self._settings, self._sites = config, settings, sites
        self._opened = False
        self._wired: dict[Crew, int] = {}  # The serial of the workers that were connected.
        self._began = self._rest = self._rests_until = 0.0

    def advance(self, crews: list[Crew]) -> None:
        """Before the fronts are attached, so that a worker has the store before any request."""
        if self.process is None and time.monotonic() >= self._rests_until:
            self.process, self._began = Process.spawn("store"), time.monotonic()
            bare = Config(model=ModelConfig(name=""), log=self._config.log)
            self.process.send(Start(bare, [], None))
        if self.process is None:
            return
        self._hear(self.process)
        if not self._opened and (planned := next((c.planned for c in crews if c.planned), None)):
            so_far = structs.replace(self.report, up=True)
            self.process.send(OpenStore(self._settings, self._spare(planned.plan), so_far))
            self._opened = True
        for crew in crews if self._opened else ():
            if crew.up and self._wired.get(crew) != crew.serial:
                self._wired[crew] = crew.serial
                for worker in crew.workers:
                    self._sites.join(worker, Wire("store"), self.process, Wire("rank"))

    @property
    def working(self) -> list[Process]:
        return [self.process] if self.process and self._opened else []

    def lose(self, hung: bool) -> Process:
        """Returns the process, which is the caller's to end."""
        process, now = self.process, time.monotonic()
        assert process
        self._hear(process)
        settled = now - self._began > SETTLED_SECONDS
        self._rest = 0 if settled else self._rest
        words = process.last_words
        log.error(
            "The KV store's process, pid %s, %s. Requests go on without it, and a new one starts "
            "%s, with nothing in memory.%s",
            process.pid,
            "made no progress" if hung else "died",
            f"in {self._rest:g} s" if self._rest else "now",
            f"\n{words.traceback or words.text}" if words else "",
        )
        self._rests_until, self._rest = now + self._rest, min(2 * self._rest + 1, MOST_REST_SECONDS)
        self.report = structs.replace(self.report, up=False, restarts=self.report.restarts + 1)
        self.process, self._opened, self._wired = None, False, {}
        return process

    def flush(self) -> None:
        """Once the workers are gone, give it a moment to write what they sent."""
        if self.process and self._wired:
            self.process.channel.hang_up()
            deadline = time.monotonic() + FLUSH_SECONDS
            while not self.process.reap() and time.monotonic() < deadline:
                time.sleep(0.01)

    def _hear(self, process: Process) -> None:
        while process.inbox:
            match process.inbox.popleft():
                case StoreReport() as report:
                    self.report = report
                case Settled(settings):
                    self._settings = settings
                case Note(level, text):
                    log.log(level, "%s", logs.printable(text))

    def _spare(self, plan: MemoryPlan) -> int:
        """Ranks of a cluster may all be here, or none."""
        ranks = self._config.parallel.ranks
        spare = min((plan.memory - plan.used) * ranks, system.memory_limit())
        return int(max(0, spare) * SPARE_SHARE)
