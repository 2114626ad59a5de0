"""The supervisor's main loop. It owns the port, and keeps API servers and workers running."""

import itertools
import logging
import signal
import socket
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from msgspec import structs

from stoker import __version__, log_relay, logs, system
from stoker.checkpoint.dtype import dtype_needs_weights
from stoker.checkpoint.source import find_model
from stoker.config import Config, HttpConfig
from stoker.errors import StokerError
from stoker.ipc.child import SupervisorLink
from stoker.ipc.control_messages import (
    FILES_CHANGED,
    Drain,
    ProcessFailure,
    RecoveryReport,
    StartupInfo,
    WorkerLost,
)
from stoker.supervisor.adapter_registry import AdapterRegistry
from stoker.supervisor.announcer import Announcer
from stoker.supervisor.api_servers import ApiServerSlot, PendingFailure
from stoker.supervisor.calls import CallServer
from stoker.supervisor.executor import Executor, LocalExecutor
from stoker.supervisor.failure import FailureInspector, FailureReporter
from stoker.supervisor.key_watcher import KeyFileWatcher
from stoker.supervisor.listener import describe_address, is_local, listen
from stoker.supervisor.preflight import prepare_startup, startup_error
from stoker.supervisor.process import (
    LocalProcess,
    ProcessFailed,
    ProcessHandle,
    ProcessMonitor,
    Shutdown,
    reap_orphans,
)
from stoker.supervisor.publisher_supervisor import PublisherSupervisor
from stoker.supervisor.store_supervisor import StoreSupervisor
from stoker.supervisor.training.controller import TrainingController
from stoker.supervisor.transfer_port import open_transfer_port, refuse_kv_transfer
from stoker.supervisor.worker_group import WorkerGroup, describe_workers

log = logging.getLogger(__name__)

# Restarts in a row that neither advance a request nor narrow the search for a poison request.
RESTART_BUDGET = 5
STABLE_SECONDS = 60  # A process that served this long was not in a crash loop.
BACKOFF_SECONDS = 30  # Between restarts past the budget, while others of its kind still serve.
DEFAULT_SHUTDOWN_DELAY_SECONDS = 5
DRAIN_GRACE_SECONDS = 3  # For the API servers to write their last replies.
EXIT_SECONDS = 1

# What fails and restarts as a whole.
_Component = WorkerGroup | ApiServerSlot


@dataclass
class _RestartState:
    """The recent failures of a worker group or an API server, and when it may next restart."""

    budget: int
    down_since: float | None = None
    up_since: float | None = None
    num_futile_restarts: int = 0
    restart_at: float = 0

    @property
    def is_over_budget(self) -> bool:
        return self.num_futile_restarts > self.budget


def serve(config: Config) -> int:
    """Run `stoker serve` in this process, and return its exit status."""
    with listen(config.http) as listener, open_transfer_port(config) as (config, transfer_listener):
        Supervisor(config, listener, transfer_listener).run()
    return 0


def main(startup: StartupInfo, link: SupervisorLink) -> None:
    """Run as the child of a program that embeds the engine, as one that holds an `LLM` does.

    That program takes the place of the API server, and handles signals itself. Only the config of
    `startup` is filled in, and the message carries the fd of the channel to the program.
    """
    system.set_process_name("stoker-super")
    program = LocalProcess("API server", socket.socket(fileno=link.control.take_fd()))
    with logs.relay_stderr():
        logs.configure(startup.config.log)
        refuse_kv_transfer(startup.config)
        Supervisor(startup.config, program).run()


class Supervisor:
    """Starts the API servers, the worker groups and the KV store, and replaces those that fail."""

    def __init__(
        self,
        config: Config,
        request_source: socket.socket | LocalProcess,
        transfer_listener: socket.socket | None = None,
    ) -> None:
        """`request_source` is a listening socket for the API servers, or an embedding program."""
        self._config = config
        self._monitor = ProcessMonitor(config.stall_timeout_seconds, self._on_signal)
        self._reporter = FailureReporter()
        self._inspector = FailureInspector()
        self._executor = _create_executor(config)
        self._groups = WorkerGroup.create_all(config.parallel, self._executor)
        self._store: StoreSupervisor | None = None
        if config.kv_store:
            self._store = StoreSupervisor(
                config, config.kv_store, self._executor, transfer_listener
            )
        self._publisher: PublisherSupervisor | None = None
        if config.kv_events:
            self._publisher = PublisherSupervisor(config.kv_events, config.log, self._executor)
        self._key_watcher: KeyFileWatcher | None = None
        self._listener: socket.socket | None = None
        self._calls = CallServer()
        self._announcer = Announcer()
        self._adapters = AdapterRegistry(config, self._calls, self._announcer)
        if isinstance(request_source, LocalProcess):
            self._slots = [ApiServerSlot(0, self._calls, self._announcer)]
            self._slots[0].process = request_source
        else:
            self._listener = request_source
            self._slots = [
                ApiServerSlot(index, self._calls, self._announcer)
                for index in range(config.parallel.api_server_count)
            ]
        self._training = TrainingController(
            config,
            self._calls,
            self._announcer,
            self._slots,
            self._groups,
            self._executor,
            self._kill,
        )
        self._restart_states: dict[_Component, _RestartState] = {}
        for group in self._groups:
            # One event, such as a lost machine, may kill each of a group's weight holders in turn.
            self._restart_states[group] = _RestartState(RESTART_BUDGET + len(group.ranks) - 1)
        for slot in self._slots:
            self._restart_states[slot] = _RestartState(RESTART_BUDGET)
        self._shared_state_fd = system.create_anonymous_file("stoker-shared-state")
        self._instance_ids = itertools.count()
        self._pending_failures: list[PendingFailure] = []
        self._unreaped: list[ProcessHandle] = []
        self._started_at = time.monotonic()
        self._may_load = False
        self._has_served = False

    def run(self) -> None:
        """Supervise until told to stop. Raises StokerError if the server cannot start or go on."""
        system.raise_open_file_limit()
        system.become_subreaper()
        with ExitStack() as stack:
            stack.enter_context(closing(self._reporter.incident_writer))
            stack.enter_context(closing(self._executor))
            stack.callback(self._kill_all)
            stack.enter_context(closing(self._calls))
            if self._listener:
                stack.enter_context(self._monitor.catch_signals())
            if path := self._config.http.api_key_file:
                self._key_watcher = KeyFileWatcher(path, self._config.http.api_keys)
                stack.callback(self._key_watcher.close)
            stack.enter_context(suppress(Shutdown))
            startup = self._start()
            while True:
                try:
                    self._advance(startup)
                    self._poll()
                except ProcessFailed as failed:
                    self._recover(failed)

    @property
    def _api_servers(self) -> list[LocalProcess]:
        return [slot.process for slot in self._slots if slot.process]

    @property
    def _rank_processes(self) -> list[ProcessHandle]:
        return [process for group in self._groups for process in group.processes]

    @property
    def _is_draining(self) -> bool:
        return self._monitor.shutdown_deadline is not None

    def _start(self) -> StartupInfo:
        """Spawn the children, and find the model's files while they import."""
        for slot in self._slots:
            slot.process = slot.process or LocalProcess.spawn("API server")
        log.info("Stoker %s is loading %s", __version__, self._config.model.name)
        for group in self._groups:
            group.start_holders()
        with self._monitor.interruptible():
            startup = prepare_startup(self._config)
            for model, directory in zip(self._config.models, startup.model_dirs, strict=True):
                if dtype_needs_weights(model, Path(directory)):
                    find_model(model)
            return startup

    def _advance(self, startup: StartupInfo) -> None:
        """Handle the children's messages, and take every step towards serving that is possible."""
        now = time.monotonic()
        for slot in self._slots:
            if not self._is_draining and now >= self._restart_states[slot].restart_at:
                self._start_api_server(slot, startup)
            slot.handle_messages()
        self._calls.advance()
        for pending in [each for each in self._pending_failures if each.is_resolved]:
            self._pending_failures.remove(pending)
            self._decide_restart(pending.group, pending.failure, pending.merge_reports())
        for group in self._groups:
            awaits_reports = any(pending.group is group for pending in self._pending_failures)
            if not awaits_reports and now >= self._restart_states[group].restart_at:
                group.advance(startup, may_load=self._may_load)
        if self._publisher:
            self._publisher.advance(self._groups)
        if not self._may_load and self._have_checks_passed():
            self._find_weights(startup)
            self._advance(startup)
        if self._store:
            self._store.advance(self._groups)
            for slot in self._slots:
                slot.send_if_new(self._store.report)
        if self._key_watcher:
            self._key_watcher.update()
            for slot in self._slots:
                slot.send_if_new(self._key_watcher.latest)
        if self._has_served or all(group.is_up for group in self._groups):
            for slot, group in itertools.product(self._slots, self._groups):
                slot.attach(group, self._executor)
            self._record_serving(startup)
        self._calls.advance()
        self._announcer.send_pending()

    def _start_api_server(self, slot: ApiServerSlot, startup: StartupInfo) -> None:
        """Spawn the slot's process if it has none, and send a new process its StartupInfo."""
        slot.process = slot.process or LocalProcess.spawn("API server")
        if slot.instance_id is None:
            slot.instance_id = next(self._instance_ids)
            fds = [self._shared_state_fd, self._listener.fileno()] if self._listener else []
            startup = structs.replace(
                startup, api_server_index=slot.index, instance_id=slot.instance_id
            )
            if self._key_watcher:  # A key that was removed must not work for a moment.
                http = structs.replace(startup.config.http, api_keys=self._key_watcher.latest.keys)
                startup.config = structs.replace(startup.config, http=http)
            slot.process.send(startup, fds)

    def _have_checks_passed(self) -> bool:
        """Whether memory is planned, the API servers' files are checked, and all ports are open."""
        if self._publisher and not self._publisher.has_started:
            return False
        are_planned = all(rank.planned for group in self._groups for rank in group.ranks)
        return are_planned and all(slot.is_checked for slot in self._slots)

    def _find_weights(self, startup: StartupInfo) -> None:
        """Find the weights and allow loading. This comes last, as it may be a long download."""
        planned = self._groups[0].ranks[0].planned
        assert planned
        self._reporter.plan = planned.plan
        with self._monitor.interruptible():
            self._adapters.load_modules(planned)
        if not self._config.model.dummy_weights:
            with self._monitor.interruptible():
                startup.model_dirs = [str(find_model(model)) for model in self._config.models]
        self._may_load = True

    def _record_serving(self, startup: StartupInfo) -> None:
        """Log what has come up, once every API server has confirmed its replicas."""
        now = time.monotonic()
        if not all(slot.is_up for slot in self._slots if slot.is_checked):
            return
        if not self._has_served:
            planned = self._groups[0].ranks[0].planned
            assert planned
            log.info(
                "%s; %s; %s",
                planned.model_info.implementation,
                planned.plan.summary,
                describe_workers(self._groups),
            )
            where = ""
            if self._listener:
                where = f" on {describe_address(self._listener, self._config.http)}"
            log.info("Ready in %.1f s%s", now - self._started_at, where)
            self._has_served = True
            self._training.on_first_served(startup)
        for component, state in self._restart_states.items():
            is_at_rest = isinstance(component, WorkerGroup) and component.is_at_rest
            if (component.is_up or is_at_rest) and state.up_since is None:
                if state.down_since is not None:
                    groups = [component] if isinstance(component, WorkerGroup) else self._groups
                    seconds = now - state.down_since
                    if any(group.should_serve for group in groups):
                        log.info(
                            "Serving again after %.2f s; %s", seconds, describe_workers(groups)
                        )
                    else:
                        log.info("Recovered after %.2f s, with no worker until one is due", seconds)
                state.up_since = now
                state.down_since = None

    def _poll(self) -> None:
        """Wait briefly for messages, and reap the dead. Raises ProcessFailed."""
        active: list[ProcessHandle] = [*self._api_servers]
        for group in self._groups:
            active += group.active_processes
        active += self._training.successors.active_processes
        others = self._rank_processes + self._training.successors.watched_processes
        if self._store and self._store.process:
            active += self._store.active_processes
            others.append(self._store.process)
        if self._publisher and self._publisher.process:
            active.append(self._publisher.process)
        elapsed_seconds = self._monitor.poll(active, others)
        for group in self._groups:
            # A stalled rank is the likelier cause of a wait, so the monitor gets to find it first.
            group.check_deadlock(elapsed_seconds, self._monitor.worker_stall_seconds + 1)
        self._unreaped = [process for process in self._unreaped if not process.reap()]
        reap_orphans([*active, *others, *self._unreaped])
        dropped_incidents = self._reporter.incident_writer.num_dropped
        for api_server in self._api_servers:
            api_server.heartbeat.report_dropped(log_relay.dropped_lines(), dropped_incidents)

    def _recover(self, failed: ProcessFailed) -> None:
        """Handle the death or hang of any process."""
        process = failed.process
        if process.is_embedding_program:
            raise Shutdown
        if process in self._training.successors.processes:
            self._training.successors.handle_failure(failed)
            return
        if self._store and process is self._store.process:
            self._kill(self._store.handle_failure(failed.is_hung))
            return
        if not self._has_served and (error := startup_error(process)):
            raise error
        if self._publisher and process is self._publisher.process:
            if not self._publisher.has_started:
                failure = self._inspector.inspect(self._publisher.process, failed.is_hung, None)
                raise StokerError(self._reporter.report(failure, None, "the server did not start"))
            self._kill(self._publisher.handle_failure(failed.is_hung))
        for slot in self._slots:
            if slot.process is process:
                self._handle_api_server_failure(slot, slot.process, failed.is_hung)
        for group in self._groups:
            if process in group.processes:
                self._handle_rank_failure(group, failed)

    def _handle_api_server_failure(
        self, slot: ApiServerSlot, process: LocalProcess, is_hung: bool
    ) -> None:
        slot.clear()
        if self._is_draining:
            self._kill(process)
            if not self._api_servers:
                raise Shutdown
        else:
            failure = self._inspector.inspect(process, is_hung, None)
            self._kill(process)
            self._decide_restart(slot, failure, None)

    def _handle_rank_failure(self, group: WorkerGroup, failed: ProcessFailed) -> None:
        """Stop the group's workers, and tell the API servers, which resubmit their requests."""
        failure = group.inspect_failure(failed)
        pending = PendingFailure(group, failure)
        worker = next((each for each in group.workers if each.rank == failure.rank), None)
        for process in group.stop(failure):
            self._kill(process)
        if not self._has_served:
            self._decide_restart(group, failure, None)
        state = self._restart_states[group]
        message = WorkerLost(
            failure.in_flight,
            failure.is_external,
            failure.kind,
            group.replicas,
            failure.rank or 0,
            worker.pid if worker else None,
            resumes_soon=group.may_adopt_cache and state.num_futile_restarts < state.budget,
        )
        for slot in self._slots:
            slot.send_worker_lost(message, pending)
        self._pending_failures.append(pending)

    def _decide_restart(
        self, component: _Component, failure: ProcessFailure, recovery: RecoveryReport | None
    ) -> None:
        """Report a failure, and choose to restart at once, to back off, or to exit."""
        if not self._has_served:
            raise StokerError(self._reporter.report(failure, None, "the server did not start"))
        state = self._restart_states[component]
        now = time.monotonic()
        was_stable = state.up_since is not None and now - state.up_since > STABLE_SECONDS
        if was_stable or (recovery and (recovery.made_progress or recovery.narrowed_suspects)):
            state.num_futile_restarts = 0
        else:
            state.num_futile_restarts += 1
        state.up_since = None
        state.down_since = now
        # The components of the same kind, this one included.
        peers = [
            each for other, each in self._restart_states.items() if type(other) is type(component)
        ]
        are_all_down = all(peer.up_since is None for peer in peers)
        next_try = f"next try in {BACKOFF_SECONDS} s"
        if failure.is_files_changed:
            state.restart_at = now + BACKOFF_SECONDS
            if are_all_down and all(now < peer.restart_at or peer.is_over_budget for peer in peers):
                report = self._reporter.report(failure, None, "the server exits")
                self._exit(report, f"{FILES_CHANGED}, and the server is exiting. See its log.")
            outcome = f"the others serve what was first loaded; {next_try}"
        elif state.is_over_budget:
            if are_all_down and all(peer.is_over_budget for peer in peers):
                outcome = f"{state.budget} restarts in a row did not help, so the server exits"
                report = self._reporter.report(failure, None, outcome)
                self._exit(report, "The model's worker keeps failing, and the server is exiting.")
            state.restart_at = now + BACKOFF_SECONDS
            outcome = f"restarts do not help, so the others serve; {next_try}"
        else:
            outcome = _describe_restart(component, failure)
        log.error("%s", self._reporter.report(failure, recovery, outcome))

    def _exit(self, report: str, reason: str) -> NoReturn:
        """Fail the clients' requests with `reason`, and then the server with `report`."""
        self._drain(0, reason)
        remaining = self._api_servers
        with suppress(Shutdown):
            while remaining:
                try:
                    self._monitor.poll(remaining)
                except ProcessFailed as failed:
                    remaining = [each for each in remaining if each is not failed.process]
        raise StokerError(report)

    def _on_signal(self, number: signal.Signals) -> None:
        if number in system.USER_SIGNALS:
            log.info("Ignoring %s; SIGTERM stops the server", number.name)
            return
        if self._is_draining and number == signal.SIGHUP:
            return  # A terminal that closes sends it more than once.
        if not self._has_served or not self._api_servers:
            log.info("Stopping on %s", number.name)
            raise Shutdown
        seconds = 0 if self._is_draining else self._config.http.shutdown_timeout_seconds
        delay = 0.0
        # The other signals come from a terminal, where someone is waiting.
        if number == signal.SIGTERM and self._listener and not self._is_draining:
            delay = choose_shutdown_delay(self._config.http, self._listener)
        taken = f"new requests are taken for {delay:g} s, and " if delay else ""
        log.info(
            "Stopping on %s; %srunning requests have %g s to finish", number.name, taken, seconds
        )
        self._drain(seconds, "The server is shutting down.", delay)

    def _drain(self, seconds: float, reason: str, delay_seconds: float = 0) -> None:
        """Give running requests `seconds` to finish, and set the deadline for the exit."""
        for api_server in self._api_servers:
            api_server.send(Drain(seconds, reason, delay_seconds))
        if self._listener:
            # The port then closes with the last API server, and no connection waits for nobody.
            self._listener.close()
        deadline = time.monotonic() + seconds + DRAIN_GRACE_SECONDS
        self._monitor.shutdown_deadline = min(deadline, self._monitor.shutdown_deadline or deadline)

    def _kill(self, process: ProcessHandle) -> None:
        """Kill a process without waiting for it, since one stuck in the kernel may never die."""
        process.kill()
        process.close()
        self._unreaped.append(process)

    def _kill_all(self) -> None:
        for process in [*self._api_servers, *self._rank_processes]:
            self._kill(process)
        if self._publisher and self._publisher.process:
            self._kill(self._publisher.process)
        if self._store and self._store.process:
            self._store.flush()
            self._store.process.kill()  # It has had its time, and is not waited for again.
        deadline = time.monotonic() + EXIT_SECONDS
        while not all(process.reap() for process in self._unreaped) and time.monotonic() < deadline:
            time.sleep(0.01)


def choose_shutdown_delay(http: HttpConfig, listener: socket.socket) -> float:
    """Return the seconds that a balancer gets to notice that the server is not ready.

    By default there are none if only this machine can connect, as in development.
    """
    if http.shutdown_delay_seconds is not None:
        return http.shutdown_delay_seconds
    if is_local(listener):
        return 0
    return min(DEFAULT_SHUTDOWN_DELAY_SECONDS, http.shutdown_timeout_seconds / 2)


def _create_executor(config: Config) -> Executor:
    if config.parallel.distributed_executor_backend != "ray":
        return LocalExecutor(config.parallel)
    from stoker.supervisor.ray.executor import RayExecutor

    return RayExecutor(config)


def _describe_restart(component: _Component, failure: ProcessFailure) -> str:
    text = f"starting a new {failure.role}"
    if isinstance(component, ApiServerSlot):
        return f"{text}; its connections are lost"
    first, last = component.ranks[0].info.rank, component.ranks[-1].info.rank
    if first != last:
        text += f", and with it the workers of all ranks from {first} to {last}"
    if component.planned and component.planned.plan.kv_cache_groups:
        text += "; the KV cache is kept" if component.may_adopt_cache else "; the KV cache is lost"
    return text
