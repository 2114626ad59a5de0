"""The supervisor's view of one of its processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress

import psutil

from stoker import system
from stoker.channel import Channel, Closed
from stoker.control import Exited, Failed, InFlight, Role, ToChild, ToSupervisor, Vitals
from stoker.pulse import STACK_SIGNAL, Phase, Pulse

STACK_SECONDS = 0.5

_STDERR = 2
_MODULES = {
    "supervisor": "stoker.supervisor.hosted",
    "front": "stoker.api.process",
    "weight holder": "stoker.replica.process",
    "store": "stoker.store.process",
}
# Idle thread pools would spin on the cores that the kernels need, and do not survive a fork.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


class Watched(ABC):
    """Here or on another machine."""

    def __init__(self, role: Role, rank: int | None, channel: Channel[ToSupervisor]) -> None:
        self.role, self.rank, self.is_host = role, rank, False
        self.pid: int | None = None
        self.channel = channel
        self.inbox: deque[ToSupervisor] = deque()
        self.last_words: Failed | None = None
        self.exits: dict[int, int] = {}  # Of the processes that it forked.
        self.silence = 0.0  # Seconds since it last showed progress.
        self._signs: object = None

    @property
    @abstractmethod
    def vitals(self) -> Vitals: ...

    @property
    @abstractmethod
    def in_flight(self) -> list[InFlight]: ...

    @abstractmethod
    def kill(self) -> None: ...

    @abstractmethod
    def reap(self) -> bool:
        """Collect it if it has died, without waiting. False if that should be tried again."""

    def began(self, pid: int) -> None:
        self.pid = pid

    def send(self, message: ToChild, descriptors: Sequence[int] = ()) -> None:
        with suppress(Closed):  # Its death is seen on the receiving side.
            self.channel.send(message, descriptors)

    def listen(self) -> bool:
        """Take in what it has said. False once its channel has closed."""
        try:
            while messages := self.channel.pending():
                for message in messages:
                    self._take(message)
        except Closed:
            return False
        return True

    def observe(self, seconds: float) -> None:
        vitals = self.vitals
        signs = vitals.count, vitals.patience
        self.silence = self.silence + seconds if signs == self._signs and not self.is_host else 0
        self._signs = signs

    def close(self) -> None:
        self.channel.close()

    def _take(self, message: ToSupervisor) -> None:
        self.silence = 0
        if isinstance(message, Failed):
            self.last_words = message
        elif isinstance(message, Exited):
            self.exits[message.pid] = message.status
        else:
            self.inbox.append(message)


class Process(Watched):
    """Made first, and then either spawned or handed to the weight holder to fork.

    One that is given a channel is the host: a program that started us, and is ours neither to
    end nor to hurry. It may be sitting in a debugger.
    """

    def __init__(
        self, role: Role, host: socket.socket | None = None, rank: int | None = None
    ) -> None:
        ours, self._theirs = (host, host) if host else socket.socketpair()
        super().__init__(role, rank, Channel(ours, ToSupervisor))
        self.is_host = host is not None
        self.pulse = Pulse()
        self._popen: subprocess.Popen[bytes] | None = None

    @classmethod
    def spawn(cls, role: Role, rank: int | None = None) -> "Process":
        process = cls(role, rank=rank)
        # -P keeps the user's working directory from shadowing our imports.
        command = [sys.executable, "-P", "-m", "stoker.child", _MODULES[role]]
        # It inherits the mask, so Ctrl-C cannot reach it before it has chosen to ignore that.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, system.STOP_SIGNALS)
        # One that sticks in a file system must not keep the log's pipe open.
        # What the others' libraries print goes to the log, since standard output may be stuck too.
        output = subprocess.DEVNULL if role == "store" else _STDERR
        try:
            process._popen = subprocess.Popen(
                [*command, *map(str, process.ties), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=process.ties,
                env=os.environ | _ENVIRONMENT,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        process.began(process._popen.pid)
        return process

    @property
    def ties(self) -> tuple[int, int]:
        return self._theirs.fileno(), self.pulse.descriptor

    def began(self, pid: int) -> None:
        super().began(pid)
        self._theirs.close()

    @property
    def vitals(self) -> Vitals:
        vitals = self.pulse.vitals
        # Imports count nothing, so until they are done any use of the machine is progress.
        return Vitals(hash(self._usage())) if vitals.phase == Phase.STARTING else vitals

    @property
    def in_flight(self) -> list[InFlight]:
        return self.pulse.in_flight

    @property
    def status(self) -> int | None:
        """How a spawned process ended. That of a forked one is in its holder's `exits`."""
        return self._popen.poll() if self._popen else None

    @property
    def stopped(self) -> bool:
        """Whether something outside has frozen it."""
        with suppress(psutil.Error):
            return bool(self.pid) and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    def ask_for_stack(self) -> None:
        self._signal(STACK_SIGNAL)
        self._signal(signal.SIGCONT)  # A stopped process handles no signal.
        deadline, stack = time.monotonic() + STACK_SECONDS, ""
        while time.monotonic() < deadline:
            time.sleep(0.02)
            if stack == (stack := self.pulse.stack) != "":
                return

    def kill(self) -> None:
        if self.status is None:
            self._signal(signal.SIGKILL)

    def close(self) -> None:
        self._theirs.close()
        super().close()
        self.pulse.close()

    def reap(self) -> bool:
        if self._popen or not self.pid:
            return not self.pid or self.status is not None
        try:  # A worker that outlives its holder becomes the supervisor's child.
            return os.waitpid(self.pid, os.WNOHANG)[0] != 0
        except ChildProcessError:
            return True

    def _signal(self, number: int) -> None:
        if self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _usage(self) -> object:
        with suppress(psutil.Error):
            if self.pid:
                process = psutil.Process(self.pid)
                family = [process, *process.children()]
                return tuple((each.cpu_times(), each.num_ctx_switches()) for each in family)
        return None


def reap_orphans(watched: Iterable[Watched]) -> None:
    """Collect the dead children that we adopted. The status of a watched one is left to it."""
    known = {process.pid for process in watched}
    with suppress(ChildProcessError):
        while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if dead.si_pid in known:
                return
            os.waitpid(dead.si_pid, 0)
