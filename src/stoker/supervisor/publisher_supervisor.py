"""Supervision of the process that publishes KV cache events."""

import logging
import os

from msgspec import structs

from stoker import system
from stoker.config import Config, KVEventsConfig, LogConfig, ModelConfig
from stoker.ipc.control_messages import PassFd, Peer, PublisherReady, StartupInfo
from stoker.supervisor.backoff import RestartBackoff
from stoker.supervisor.executor import Executor
from stoker.supervisor.process import LocalProcess
from stoker.supervisor.worker_group import WorkerGroup

log = logging.getLogger(__name__)

_NUMBER_BYTES = 8
_ALL_INTERFACES = ("tcp://0.0.0.0:", "tcp://[::]:")


class PublisherSupervisor:
    """Starts and restarts the publisher. Once the server is up, no failure of it is fatal."""

    def __init__(self, config: KVEventsConfig, log_config: LogConfig, executor: Executor) -> None:
        self.process: LocalProcess | None = None
        self.has_started = False  # Whether any publisher has opened the sockets.
        self._config = config
        self._log_config = log_config
        self._executor = executor
        self._backoff = RestartBackoff()
        self._connected_generations: dict[WorkerGroup, int] = {}
        # Each replica's next sequence number, from which a new publisher counts on.
        self._numbers_fd = system.create_anonymous_file("stoker-event-numbers")
        os.ftruncate(self._numbers_fd, _NUMBER_BYTES * len(config.endpoints))

    def start(self) -> LocalProcess:
        self.process = LocalProcess.spawn("event publisher")
        self._backoff.record_start()
        config = Config(model=ModelConfig(name=""), log=self._log_config, kv_events=self._config)
        self.process.send(StartupInfo(config, [], None), [self._numbers_fd])
        return self.process

    def advance(self, groups: list[WorkerGroup]) -> None:
        """Take the next steps: start the process, and connect new drivers to it."""
        if self.process is None and not self._backoff.is_due:
            return
        process = self.process or self.start()
        while process.inbox:
            if isinstance(message := process.inbox.popleft(), PublisherReady):
                self._record_ready(message)
        for group in groups:
            if group.is_up and self._connected_generations.get(group) != group.generation:
                self._connected_generations[group] = group.generation
                for replica, driver in group.drivers.items():
                    self._executor.connect(
                        driver, PassFd(Peer.EVENT_PUBLISHER), process, PassFd(Peer.RANK, replica)
                    )

    def handle_failure(self, is_hung: bool) -> LocalProcess:
        """Log the failure and schedule a restart. Returns the process, for the caller to kill."""
        process, self.process = self.process, None
        assert process
        self._connected_generations.clear()
        error = process.fatal_error
        log.error(
            "The publisher of KV cache events, pid %s, %s. Requests go on, and a new one starts "
            "%s.%s",
            process.pid,
            "made no progress" if is_hung else "died",
            self._backoff.record_failure(),
            f"\n{error.traceback or error.message}" if error else "",
        )
        return process

    def _record_ready(self, ready: PublisherReady) -> None:
        # A successor must bind the ports that the system chose for this one.
        self._config = structs.replace(self._config, endpoints=ready.endpoints)
        self.has_started = True
        for replica, (events, replay) in enumerate(ready.endpoints):
            where = f"{'on' if events.binds else 'to'} {events.address}"
            if replay:
                where += f", with replay on {replay.address}"
            if any(address in where for address in _ALL_INTERFACES):
                where += "; anyone who reaches that can read the tokens of prompts and outputs"
            log.info("Publishing the KV cache events of replica %d %s", replica, where)
