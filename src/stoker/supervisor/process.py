"""The supervisor's handles on its processes, and the monitor that detects deaths and hangs."""

import os
import signal
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

import psutil

from stoker import system
from stoker.ipc.channel import Channel, ChannelClosed, wait_readable
from stoker.ipc.control_messages import (
    ChildExited,
    FatalError,
    HeartbeatState,
    InFlightRange,
    ProcessRole,
    ToChild,
    ToSupervisor,
)
from stoker.ipc.heartbeat import STACK_SIGNAL, Heartbeat, Phase

T = TypeVar("T")

POLL_SECONDS = 0.25
STACK_DUMP_SECONDS = 0.5
MIN_STALL_SECONDS = 1  # An idle worker ticks its heartbeat less often than a busy one.
# Killing an API server loses all its streams, so a short --stall-timeout does not apply to it.
MIN_API_SERVER_STALL_SECONDS = 60

_STDERR = 2
_MAIN_MODULES = {
    "supervisor": "stoker.supervisor.server",
    "API server": "stoker.api.server",
    "weight holder": "stoker.worker.weight_holder",
    "store": "stoker.kv_store.process",
    "event publisher": "stoker.kv_events.process",
}
# Idle thread pools would spin on the cores that the kernels need, and do not survive a fork.
_CHILD_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


class ProcessHandle(ABC):
    """A supervised process, on this machine or another: its channel, messages and heartbeat."""

    def __init__(self, role: ProcessRole, rank: int | None, channel: Channel[ToSupervisor]) -> None:
        self.role = role
        self.rank = rank
        self.channel = channel
        self.is_embedding_program = False
        self.pid: int | None = None
        self.inbox: deque[ToSupervisor] = deque()
        self.fatal_error: FatalError | None = None
        self.child_exit_statuses: dict[int, int] = {}  # Of the processes that it forked, by pid.
        self.stalled_seconds = 0.0  # Since it last ticked its heartbeat or sent a message.
        self._last_ticks: tuple[int, int] | None = None

    @property
    @abstractmethod
    def heartbeat_state(self) -> HeartbeatState: ...

    @property
    @abstractmethod
    def in_flight(self) -> list[InFlightRange]:
        """The token ranges that it is computing, or was computing when it died."""

    @abstractmethod
    def kill(self) -> None:
        """Kill it, without waiting for it to die."""

    @abstractmethod
    def reap(self) -> bool:
        """Collect it if it has died, without blocking. False means to try again later."""

    def on_started(self, pid: int) -> None:
        """Record that it has been spawned or forked."""
        self.pid = pid

    def send(self, message: ToChild, fds: Sequence[int] = ()) -> None:
        """Send a message. A dead process raises nothing here, as the monitor will notice it."""
        with suppress(ChannelClosed):
            self.channel.send(message, fds)

    def receive_pending(self) -> bool:
        """Take in the messages that have arrived. Returns False once its channel has closed."""
        try:
            while messages := self.channel.receive_pending():
                for message in messages:
                    self._handle_message(message)
        except ChannelClosed:
            return False
        return True

    def update_stall(self, elapsed_seconds: float) -> None:
        """Add to `stalled_seconds` if the heartbeat has not moved since the last call."""
        state = self.heartbeat_state
        ticks = state.progress_ticks, state.waiting_ticks
        if ticks == self._last_ticks and not self.is_embedding_program:
            self.stalled_seconds += elapsed_seconds
        else:
            self.stalled_seconds = 0
        self._last_ticks = ticks

    def close(self) -> None:
        self.channel.close()

    def _handle_message(self, message: ToSupervisor) -> None:
        self.stalled_seconds = 0
        if isinstance(message, FatalError):
            self.fatal_error = message
        elif isinstance(message, ChildExited):
            self.child_exit_statuses[message.pid] = message.status
        else:
            self.inbox.append(message)


class LocalProcess(ProcessHandle):
    """A process on this machine. The handle comes first, and then the spawn or the fork.

    A handle made from an existing `connection` is for the embedding program: one that holds an
    `LLM` and started the supervisor. That is never killed or timed out, as it may be in a debugger.
    """

    def __init__(
        self, role: ProcessRole, connection: socket.socket | None = None, rank: int | None = None
    ) -> None:
        if connection:
            our_end = self._child_end = connection
        else:
            our_end, self._child_end = socket.socketpair()
        super().__init__(role, rank, Channel(our_end, ToSupervisor))
        self.is_embedding_program = connection is not None
        self.heartbeat = Heartbeat()
        self._popen: subprocess.Popen[bytes] | None = None
        self._adopted_exit_status: int | None = None

    @classmethod
    def spawn(cls, role: ProcessRole, rank: int | None = None) -> "LocalProcess":
        """Start a new interpreter that runs the main module of `role`."""
        process = cls(role, rank=rank)
        # -P keeps the user's working directory from shadowing our imports.
        command = [sys.executable, "-P", "-m", "stoker.ipc.child", _MAIN_MODULES[role]]
        # The child inherits the mask, so Ctrl-C cannot reach it before it starts to ignore that.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, system.STOP_SIGNALS)
        # The KV store's process may get stuck in a file system, and must not hold the log's pipe.
        # What the others' libraries print goes to the log, since standard output may block too.
        output = subprocess.DEVNULL if role == "store" else _STDERR
        try:
            process._popen = subprocess.Popen(
                [*command, *map(str, process.child_fds), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=process.child_fds,
                env=os.environ | _CHILD_ENVIRONMENT,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        process.on_started(process._popen.pid)
        return process

    @property
    def child_fds(self) -> tuple[int, int]:
        """The fds that the child needs: its end of the control channel, and its heartbeat."""
        return self._child_end.fileno(), self.heartbeat.fd

    def on_started(self, pid: int) -> None:
        super().on_started(pid)
        self.close_child_end()

    def close_child_end(self) -> None:
        self._child_end.close()

    @property
    def heartbeat_state(self) -> HeartbeatState:
        state = self.heartbeat.state
        if state.phase == Phase.STARTING:
            # Imports do not tick the heartbeat, so until they are done any CPU use is progress.
            return HeartbeatState(progress_ticks=hash(self._cpu_usage()))
        return state

    @property
    def in_flight(self) -> list[InFlightRange]:
        return self.heartbeat.in_flight

    @property
    def exit_status(self) -> int | None:
        """How the process ended. A worker's is in its parent's `child_exit_statuses`."""
        if self._popen:
            return self._popen.poll()
        # A weight holder that another has forked is this process's child too.
        if self.role == "weight holder" and self.pid and self._adopted_exit_status is None:
            with suppress(ChildProcessError):
                exited_pid, wait_status = os.waitpid(self.pid, os.WNOHANG)
                if exited_pid:
                    self._adopted_exit_status = os.waitstatus_to_exitcode(wait_status)
        return self._adopted_exit_status

    @property
    def is_stopped(self) -> bool:
        """Whether a signal such as SIGSTOP has suspended it."""
        with suppress(psutil.Error):
            return bool(self.pid) and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    def dump_stack(self) -> None:
        """Make it write its stack to its heartbeat file, and wait until the dump stops growing."""
        self._send_signal(STACK_SIGNAL)
        self._send_signal(signal.SIGCONT)  # A stopped process handles no signal.
        deadline = time.monotonic() + STACK_DUMP_SECONDS
        previous = ""
        while time.monotonic() < deadline:
            time.sleep(0.02)
            stack = self.heartbeat.stack
            if stack and stack == previous:
                return
            previous = stack

    def kill(self) -> None:
        if self.exit_status is None:
            self._send_signal(signal.SIGKILL)

    def close(self) -> None:
        self._child_end.close()
        super().close()
        self.heartbeat.close()

    def reap(self) -> bool:
        if not self.pid:
            return True
        if self._popen:
            return self.exit_status is not None
        try:  # A worker that outlives its weight holder becomes the supervisor's child.
            return os.waitpid(self.pid, os.WNOHANG)[0] != 0
        except ChildProcessError:
            return True

    def _send_signal(self, number: int) -> None:
        if self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _cpu_usage(self) -> object:
        """A hashable value that changes whenever the process or one of its children runs."""
        with suppress(psutil.Error):
            if self.pid:
                process = psutil.Process(self.pid)
                family = [process, *process.children()]
                return tuple((each.cpu_times(), each.num_ctx_switches()) for each in family)
        return None


def reap_orphans(supervised: Iterable[ProcessHandle]) -> None:
    """Collect dead adopted children. A supervised process's exit status is left to its handle."""
    known_pids = {process.pid for process in supervised}
    with suppress(ChildProcessError):
        while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if dead.si_pid in known_pids:
                return
            os.waitpid(dead.si_pid, 0)


class ProcessFailed(Exception):
    """A supervised process has died, or has stopped making progress."""

    def __init__(self, process: ProcessHandle, is_hung: bool = False) -> None:
        self.process = process
        self.is_hung = is_hung


class Shutdown(BaseException):
    """Ends the supervisor's main loop for a normal exit."""


class ProcessMonitor:
    """Waits for messages from processes. Every wait also ends on a death, a stall or a signal."""

    def __init__(self, stall_seconds: float, on_signal: Callable[[signal.Signals], None]) -> None:
        self.worker_stall_seconds = max(stall_seconds, MIN_STALL_SECONDS)
        self.shutdown_deadline: float | None = None  # Past it, `poll` raises Shutdown.
        self._on_signal = on_signal
        self._pending_signals: list[int] = []
        self._is_interruptible = False
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._last_poll = time.monotonic()

    @contextmanager
    def catch_signals(self) -> Iterator[None]:
        """Queue stop and user signals, so that `poll` passes them to `on_signal`.

        Enter this early: process 1 of a container ignores every signal that has no handler.
        """
        handled = system.STOP_SIGNALS | system.USER_SIGNALS
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
            handled.remove(signal.SIGHUP)
        old_handlers = {number: signal.signal(number, self._queue_signal) for number in handled}
        old_fd = signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(old_fd)
            for number, handler in old_handlers.items():
                signal.signal(number, handler)
            self._wakeup_reader.close()
            self._wakeup_writer.close()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Handle signals as they arrive, during long work such as a download that does not poll."""
        self._is_interruptible = True
        try:
            self._handle_signals()
            yield
        finally:
            self._is_interruptible = False

    def expect(
        self, process: ProcessHandle, message_type: type[T], others: Iterable[ProcessHandle] = ()
    ) -> T:
        """Poll until `process` sends a message of this type, and discard those before it."""
        while True:
            while process.inbox:
                if isinstance(message := process.inbox.popleft(), message_type):
                    return message
            self.poll([process], others)

    def poll(self, active: Iterable[ProcessHandle], others: Iterable[ProcessHandle] = ()) -> float:
        """Wait briefly for messages, and return the seconds since the last poll.

        Raises ProcessFailed if any of the processes has died, or an `active` one has stalled.
        """
        active = list(active)
        processes = list(dict.fromkeys([*others, *active]))
        ready = wait_readable(
            [self._wakeup_reader, *(each.channel for each in processes)], POLL_SECONDS
        )
        if self._wakeup_reader.fileno() in ready:
            self._wakeup_reader.recv(4096)
        self._handle_signals()
        now = time.monotonic()
        if self.shutdown_deadline and now > self.shutdown_deadline:
            raise Shutdown
        # Time in which the supervisor did not run either, as after Ctrl-Z, is not a stall.
        elapsed_seconds = min(now - self._last_poll, 2 * POLL_SECONDS)
        self._last_poll = now
        for process in processes:
            if process.channel.fileno() in ready and not process.receive_pending():
                raise ProcessFailed(process)
        for process in active:
            process.update_stall(elapsed_seconds)
            if process.stalled_seconds >= self._stall_limit_seconds(process):
                raise ProcessFailed(process, is_hung=True)
        return elapsed_seconds

    def _stall_limit_seconds(self, process: ProcessHandle) -> float:
        if process.role == "API server":
            return max(self.worker_stall_seconds, MIN_API_SERVER_STALL_SECONDS)
        return self.worker_stall_seconds

    def _queue_signal(self, number: int, _: object) -> None:
        self._pending_signals.append(number)
        if self._is_interruptible:
            self._handle_signals()

    def _handle_signals(self) -> None:
        while self._pending_signals:
            self._on_signal(signal.Signals(self._pending_signals.pop(0)))
