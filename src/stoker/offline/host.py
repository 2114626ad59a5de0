"""The engine on a thread of the program that uses it, with a supervisor as its child.

The thread has its own event loop, so the program's loop, signals and logging are left alone, and
a worker is replaced even while the program does something else.
"""

import asyncio
import os
import socket
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from stoker.api import front
from stoker.api.service import Service
from stoker.channel import Channel, Closed
from stoker.config import Config
from stoker.control import Checked, Lost, Start, ToChild
from stoker.engine.admission import Admission
from stoker.engine.engine import UNLIMITED
from stoker.errors import StokerError, Unavailable
from stoker.supervisor.failure import Examiner
from stoker.supervisor.preflight import refusal
from stoker.supervisor.processes import Process
from stoker.supervisor.report import Reporter

T = TypeVar("T")

EXIT_SECONDS = 3


class Host:
    """Returns once the model is loaded. Any thread may use it."""

    def __init__(self, config: Config) -> None:
        # Those limits keep one client from crowding out the others, and here there is one.
        limits = replace(config.limits, queued_requests=UNLIMITED, queued_tokens=UNLIMITED)
        self.config = replace(config, limits=limits)
        self._pid, self._examiner = os.getpid(), Examiner()
        ours, self._theirs = socket.socketpair()
        self._control = Channel[ToChild](ours, ToChild)
        self._loading: Future[tuple[Start, Service]] = Future()
        self._admission: Admission | None = None
        self._lock = threading.Lock()
        self._closing = False
        self._ended: str | None = None
        self._thread = threading.Thread(target=self._run, name="stoker", daemon=True)
        try:
            self._thread.start()
            self.start, self.service = self._loading.result()
        except BaseException:
            self.close()
            raise

    @property
    def admission(self) -> Admission:
        """Do not keep it: its processes must end with the engine's."""
        admission = self._admission
        self.check()
        assert admission
        return admission

    @property
    def window(self) -> int:
        """Enough sequences at once that the worker never waits for its next."""
        return 2 * self.config.scheduler.max_seqs

    def check(self) -> None:
        if os.getpid() != self._pid:
            raise Unavailable(
                "This engine belongs to the process that made it, and a fork cannot use it.",
                "Share it between threads, or make one in each process.",
            )
        if self._ended:
            raise Unavailable(self._ended)

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Run it on the engine's loop. Cancelling the future cancels it."""
        try:
            self.check()  # First without the lock, which a fork may have inherited as held.
            with self._lock:
                self.check()
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        except Unavailable:
            work.close()
            raise

    def close(self) -> None:
        """It takes no lock, since the garbage collector may call it anywhere."""
        if os.getpid() == self._pid:
            self._closing = True
            self._control.hang_up()
            if self._thread.is_alive() and self._thread is not threading.current_thread():
                self._thread.join(2 * EXIT_SECONDS)

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                self._loop = runner.get_loop()
                runner.run(self._main())
        except BaseException as error:
            if self._loading.done():
                raise
            self._loading.set_exception(error)
        finally:
            self._theirs.close()
            self._control.close()

    async def _main(self) -> None:
        # From this thread, since Linux ends a child when the thread that started it ends.
        supervisor, service = Process.spawn("supervisor"), None
        try:
            with self._theirs, suppress(Closed):
                supervisor.send(Start(self.config, [], None), [self._theirs.fileno()])
            with suppress(Closed):
                start = self._control.receive()
                assert isinstance(start, Start), start
                service = front.load(start)
                self._control.send(Checked())
                await self._serve(start, service)
        except BaseException:
            self._closing = True
            raise
        finally:
            error = self._end(supervisor)
            if service:
                await _fail_all(service, str(error))
                self._admission = None
                service.engine.release()
        if not self._loading.done():
            raise error

    async def _serve(self, start: Start, service: Service) -> None:
        engine = service.engine

        async def announce() -> None:
            self._admission = await engine.admission()
            self._loading.set_result((start, service))

        def on_tick() -> None:
            if engine.healthy and not announcing:
                announcing.append(asyncio.create_task(announce()))

        announcing: list[asyncio.Task[None]] = []
        # Told to drain, the supervisor has given up, and says why once we have left.
        await front.obey(service, self._control, lambda _: self._control.hang_up(), on_tick)

    def _end(self, supervisor: Process) -> StokerError:
        """Hanging up makes it end its children and exit. Returns why there is no engine now."""
        self._control.hang_up()
        # While it downloads it does not listen, and its children die with it.
        patient = self._loading.done() or not self._closing
        deadline = time.monotonic() + EXIT_SECONDS * patient
        while supervisor.listen() and time.monotonic() < deadline:
            supervisor.channel.wait(0.05)
        error = StokerError("The engine was shut down.") if self._closing else refusal(supervisor)
        if error is None:
            failure = self._examiner.examine(supervisor, False, None)
            error = StokerError(Reporter().report(failure, None, "the engine has stopped"))
        with self._lock:
            self._ended = str(error)
        supervisor.kill()
        supervisor.close()
        deadline = time.monotonic() + EXIT_SECONDS
        while not supervisor.reap() and time.monotonic() < deadline:
            time.sleep(0.005)
        return error


async def _fail_all(service: Service, reason: str) -> None:
    await service.engine.drain(0, reason)
    await service.engine.detach(Lost([], from_outside=True, kind="killed"))
    await asyncio.sleep(0)  # For the work that was submitted last to begin, and be refused.
