"""The supervisor's view of one of its processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import psutil

from stoker.channel import Channel, Closed
from stoker.messages import Exited, Failed, ToChild, ToSupervisor
from stoker.pulse import Phase, Pulse

Role = Literal["supervisor", "front", "weight holder", "worker"]

STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
STACK_SECONDS = 0.5

_MODULES = {
    "supervisor": "stoker.supervisor.hosted",
    "front": "stoker.api.process",
    "weight holder": "stoker.replica.process",
}
# Idle thread pools would spin on the cores that the kernels need, and do not survive a fork.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


class Process:
    """Made first, and then either spawned or handed to the weight holder to fork.

    One that is given a channel is the host: a program that started us, and is ours neither to
    end nor to hurry. It may be sitting in a debugger.
    """

    def __init__(self, role: Role, host: socket.socket | None = None) -> None:
        self.role, self.is_host = role, host is not None
        self.pid: int | None = None
        self.pulse = Pulse()
        self.inbox: deque[ToSupervisor] = deque()
        self.last_words: Failed | None = None
        self.exits: dict[int, int] = {}  # Of the processes that it forked.
        self.silence = 0.0  # Seconds since it last showed progress.
        self._signs: object = None
        self._popen: subprocess.Popen[bytes] | None = None
        ours, self._theirs = (host, host) if host else socket.socketpair()
        self.channel = Channel[ToSupervisor](ours, ToSupervisor)

    @classmethod
    def spawn(cls, role: Role) -> "Process":
        process = cls(role)
        # -P keeps the user's working directory from shadowing our imports.
        command = [sys.executable, "-P", "-m", "stoker.child", _MODULES[role]]
        # It inherits the mask, so Ctrl-C cannot reach it before it has chosen to ignore that.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            process._popen = subprocess.Popen(
                [*command, *map(str, process.ties), str(os.getpid())],
                stdin=subprocess.DEVNULL,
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
        self.pid = pid
        self._theirs.close()

    def send(self, message: ToChild, descriptors: Sequence[int] = ()) -> None:
        with suppress(Closed):  # Its death is seen on the receiving side.
            self.channel.send(message, descriptors)

    def listen(self) -> bool:
        """Take in what it has said. False once its channel has closed."""
        try:
            while messages := self.channel.pending():
                self.silence = 0
                for message in messages:
                    if isinstance(message, Failed):
                        self.last_words = message
                    elif isinstance(message, Exited):
                        self.exits[message.pid] = message.status
                    else:
                        self.inbox.append(message)
        except Closed:
            return False
        return True

    def observe(self, seconds: float) -> None:
        # Imports count nothing, so until they are done any use of the machine is progress.
        signs = (self.pulse.count, self.pulse.phase is Phase.STARTING and self._usage())
        self.silence = self.silence + seconds if signs == self._signs and not self.is_host else 0
        self._signs = signs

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
        self._signal(signal.SIGUSR1)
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
        self.channel.close()
        self.pulse.close()

    def reap(self) -> bool:
        """Collect it if it has died, without waiting. False if that should be tried again."""
        if self._popen or not self.pid:
            return not self.pid or self.status is not None
        try:  # A worker that outlives its holder becomes our child, if we are process 1.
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
                return [(each.cpu_times(), each.num_ctx_switches()) for each in family]
        return None
