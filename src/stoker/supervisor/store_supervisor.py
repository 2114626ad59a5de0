"""Supervision of the KV store's process."""

import logging
import socket
import time

from msgspec import structs

from stoker import logs, system
from stoker.config import Config, KVStoreConfig, ModelConfig, RankInfo
from stoker.ipc.control_messages import PassFd, Peer, StartupInfo
from stoker.ipc.model_info import MemoryPlan
from stoker.ipc.store_messages import LogMessage, OpenStore, StoreConfigured, StoreReport
from stoker.supervisor.backoff import RestartBackoff
from stoker.supervisor.executor import Executor
from stoker.supervisor.process import LocalProcess
from stoker.supervisor.worker_group import WorkerGroup

log = logging.getLogger(__name__)

# The memory tier's share of what the memory plan leaves. The rest is for blocks in transit.
MEMORY_FRACTION = 0.8
FLUSH_SECONDS = 1


class StoreSupervisor:
    """Starts and restarts the KV store's process. Nothing waits for it, and no failure is fatal."""

    def __init__(
        self,
        config: Config,
        store_config: KVStoreConfig,
        executor: Executor,
        transfer_listener: socket.socket | None,
    ) -> None:
        self.process: LocalProcess | None = None
        self.report = StoreReport(is_up=False)
        self._config = config
        self._store_config = store_config
        self._executor = executor
        self._transfer_fds = [transfer_listener.fileno()] if transfer_listener else []
        self._is_open = False
        self._connected_generations: dict[WorkerGroup, int] = {}
        self._backoff = RestartBackoff()

    def advance(self, groups: list[WorkerGroup]) -> None:
        """Take the next steps: start the process, open the store, and connect new workers to it.

        Call this before attaching API servers, so that a worker has the store before any request.
        """
        if self.process is None and self._backoff.is_due:
            self.process = LocalProcess.spawn("store")
            self._backoff.record_start()
            log_only = Config(model=ModelConfig(name=""), log=self._config.log)
            self.process.send(StartupInfo(log_only, [], None))
        if self.process is None:
            return
        self._handle_messages(self.process)
        if not self._is_open:
            planned = next((group.planned for group in groups if group.planned), None)
            if planned is None:
                return
            available_bytes = self._available_bytes(planned.plan)
            previous_report = structs.replace(self.report, is_up=True)
            driver_ranks = list(RankInfo(self._config.parallel).driver_ranks)
            command = OpenStore(self._store_config, available_bytes, previous_report, driver_ranks)
            self.process.send(command, self._transfer_fds)
            self._is_open = True
        for group in groups:
            if group.is_up and self._connected_generations.get(group) != group.generation:
                self._connected_generations[group] = group.generation
                for worker in group.workers:
                    to_store = PassFd(Peer.RANK, worker.rank or 0)
                    self._executor.connect(worker, PassFd(Peer.KV_STORE), self.process, to_store)

    @property
    def active_processes(self) -> list[LocalProcess]:
        """The store's process, once it is open and so must show progress."""
        return [self.process] if self.process and self._is_open else []

    def handle_failure(self, is_hung: bool) -> LocalProcess:
        """Log the failure and schedule a restart. Returns the process, for the caller to kill."""
        process = self.process
        assert process
        self._handle_messages(process)
        error = process.fatal_error
        log.error(
            "The KV store's process, pid %s, %s. Requests go on without it, and a new one starts "
            "%s, with nothing in memory.%s",
            process.pid,
            "made no progress" if is_hung else "died",
            self._backoff.record_failure(),
            f"\n{error.traceback or error.message}" if error else "",
        )
        self.report = structs.replace(self.report, is_up=False, restarts=self.report.restarts + 1)
        self.process = None
        self._is_open = False
        self._connected_generations.clear()
        return process

    def flush(self) -> None:
        """Give the process a moment to write what the workers sent. Call it once they are gone."""
        if self.process and self._connected_generations:
            self.process.channel.shutdown()
            deadline = time.monotonic() + FLUSH_SECONDS
            while not self.process.reap() and time.monotonic() < deadline:
                time.sleep(0.01)

    def _handle_messages(self, process: LocalProcess) -> None:
        while process.inbox:
            match process.inbox.popleft():
                case StoreReport() as report:
                    self.report = report
                case StoreConfigured(store_config):
                    self._store_config = store_config
                case LogMessage(level, text):
                    log.log(level, "%s", logs.escape_control_chars(text))

    def _available_bytes(self, plan: MemoryPlan) -> int:
        """The most that the memory tier may take, given one rank's plan.

        Under Ray, all or none of the ranks may be on this machine, so its own memory is a cap too.
        """
        headroom = (
            plan.memory_bytes - plan.used_bytes
        ) * self._config.parallel.world_size_across_dp
        return int(max(0, min(headroom, system.memory_limit())) * MEMORY_FRACTION)
