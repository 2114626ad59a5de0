"""Waiting on processes. Every wait ends: in the message, a death, a stall or a signal."""

import signal
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from stoker import system
from stoker.channel import wait_for
from stoker.supervisor.processes import Watched

T = TypeVar("T")

POLL_SECONDS = 0.25
MIN_STALL_SECONDS = 1  # An idle worker shows that it is alive less often than a busy one.
# Ending the front loses every stream, so a short --stall-timeout does not apply to it.
MIN_FRONT_STALL_SECONDS = 60


class Died(Exception):
    def __init__(self, process: Watched, hung: bool = False) -> None:
        self.process, self.hung = process, hung


class Stop(BaseException):
    """The server is to exit, and nothing has failed."""


class Watch:
    def __init__(self, stall_seconds: float, on_signal: Callable[[signal.Signals], None]) -> None:
        self.worker_stall_seconds = max(stall_seconds, MIN_STALL_SECONDS)
        self._on_signal = on_signal
        self.deadline: float | None = None
        self._signals: list[int] = []
        self._at_once = False
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._last = time.monotonic()

    @contextmanager
    def signals(self) -> Iterator[None]:
        """Process 1 has no default actions, so even the first moments need a handler."""
        handled = system.STOP_SIGNALS | system.USER_SIGNALS
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
            handled.remove(signal.SIGHUP)
        before = {number: signal.signal(number, self._note) for number in handled}
        waker = signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(waker)
            for number, handler in before.items():
                signal.signal(number, handler)
            self._woken.close()
            self._waker.close()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For long work of the supervisor's own, during which it does not poll."""
        self._at_once = True
        try:
            self._handle_signals()
            yield
        finally:
            self._at_once = False

    def expect(self, process: Watched, kind: type[T], others: Iterable[Watched] = ()) -> T:
        while True:
            while process.inbox:
                if isinstance(message := process.inbox.popleft(), kind):
                    return message
            self.poll([process], others)

    def poll(self, working: Iterable[Watched], others: Iterable[Watched] = ()) -> float:
        """Any of them may die; only the working must show progress. Gives the seconds passed."""
        working = list(working)
        everyone = list(dict.fromkeys([*others, *working]))
        ready = wait_for([self._woken, *(each.channel for each in everyone)], POLL_SECONDS)
        if self._woken.fileno() in ready:
            self._woken.recv(4096)
        self._handle_signals()
        now = time.monotonic()
        if self.deadline and now > self.deadline:
            raise Stop
        # Time during which we did not run either, as after Ctrl-Z, is not theirs to answer for.
        passed, self._last = min(now - self._last, 2 * POLL_SECONDS), now
        for process in everyone:
            if process.channel.fileno() in ready and not process.listen():
                raise Died(process)
        for process in working:
            process.observe(passed)
            floor = MIN_FRONT_STALL_SECONDS if process.role == "front" else 0
            if process.silence >= max(self.worker_stall_seconds, floor):
                raise Died(process, hung=True)
        return passed

    def _note(self, number: int, _: object) -> None:
        self._signals.append(number)
        if self._at_once:
            self._handle_signals()

    def _handle_signals(self) -> None:
        while self._signals:
            self._on_signal(signal.Signals(self._signals.pop(0)))
