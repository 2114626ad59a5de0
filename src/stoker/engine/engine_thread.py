"""Runs the engine inside another program, for the Python API and `run-batch`."""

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

from stoker.config import Config
from stoker.engine.context import EngineContext, load_engine_context
from stoker.engine.control_loop import run_control_loop
from stoker.engine.engine import UNLIMITED, Engine
from stoker.engine.input_processor import InputProcessor
from stoker.errors import StokerError, Unavailable
from stoker.ipc.channel import Channel, ChannelClosed
from stoker.ipc.control_messages import ApiServerChecked, StartupInfo, ToChild, WorkerLost
from stoker.supervisor.failure import FailureInspector, FailureReporter
from stoker.supervisor.preflight import startup_error
from stoker.supervisor.process import LocalProcess

T = TypeVar("T")

EXIT_WAIT_SECONDS = 3


class EngineThread:
    """An engine on a thread of its own, with a supervisor as this program's child process.

    The program takes the place of the API server. The thread has its own event loop, so the
    program's loop, signals and logging are left alone, and a worker is replaced even while the
    program is busy. Any thread may call the methods.
    """

    def __init__(self, config: Config) -> None:
        """Start the engine, and return once the model is loaded."""
        # The queue limits keep one client from crowding out others, and here there is only one.
        limits = replace(
            config.limits,
            max_num_queued_reqs=UNLIMITED,
            max_num_queued_tokens=UNLIMITED,
            max_queue_seconds=0,
        )
        self.config = replace(config, limits=limits)
        self._pid = os.getpid()
        self._failure_inspector = FailureInspector()
        own_socket, self._supervisor_socket = socket.socketpair()
        self._control = Channel[ToChild](own_socket, ToChild)
        self._loaded: Future[tuple[StartupInfo, EngineContext]] = Future()
        self._input_processor: InputProcessor | None = None
        self._lock = threading.Lock()
        self._is_closing = False
        self._stop_reason: str | None = None
        self._thread = threading.Thread(target=self._run_thread, name="stoker", daemon=True)
        try:
            self._thread.start()
            startup_info, context = self._loaded.result()
        except BaseException:
            self.close()
            raise
        self.startup_info = startup_info
        self.context = context

    @property
    def input_processor(self) -> InputProcessor:
        """The input processor. Do not store it: its helper processes must exit with the engine."""
        input_processor = self._input_processor
        self.check_alive()
        assert input_processor
        return input_processor

    @property
    def max_in_flight(self) -> int:
        """How many sequences to keep submitted, so that the worker never waits for the next."""
        return 2 * self.config.scheduler.max_num_seqs

    def check_alive(self) -> None:
        """Raise `Unavailable` if the engine has stopped, or if this process is a fork."""
        if os.getpid() != self._pid:
            raise Unavailable(
                "This engine belongs to the process that made it, and a fork cannot use it.",
                "Share it between threads, or make one in each process.",
            )
        if self._stop_reason:
            raise Unavailable(self._stop_reason)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Run a coroutine on the engine's event loop. Cancelling the future cancels it."""
        try:
            self.check_alive()  # First without the lock, which a fork may have inherited as held.
            with self._lock:
                self.check_alive()
                return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        except Unavailable:
            coroutine.close()
            raise

    def close(self) -> None:
        """Stop the engine. It takes no lock, since the garbage collector may call it anywhere."""
        if os.getpid() == self._pid:
            self._is_closing = True
            self._control.shutdown()
            if self._thread.is_alive() and self._thread is not threading.current_thread():
                self._thread.join(2 * EXIT_WAIT_SECONDS)

    def _run_thread(self) -> None:
        try:
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                self._loop = runner.get_loop()
                runner.run(self._main())
        except BaseException as error:
            if self._loaded.done():
                raise
            self._loaded.set_exception(error)
        finally:
            self._supervisor_socket.close()
            self._control.close()

    async def _main(self) -> None:
        # It is spawned from this thread, since Linux kills it when the spawning thread ends.
        supervisor = LocalProcess.spawn("supervisor")
        context = None
        try:
            with self._supervisor_socket, suppress(ChannelClosed):
                supervisor.send(
                    StartupInfo(self.config, [], None), [self._supervisor_socket.fileno()]
                )
            with suppress(ChannelClosed):
                startup_info = self._control.receive()
                assert isinstance(startup_info, StartupInfo), startup_info
                context = load_engine_context(startup_info)
                self._control.send(ApiServerChecked())
                await self._serve(startup_info, context)
        except BaseException:
            self._is_closing = True
            raise
        finally:
            error = self._stop_supervisor(supervisor)
            if context:
                await _fail_all_requests(context.engine, str(error))
                self._input_processor = None
                context.engine.release()
        if not self._loaded.done():
            raise error

    async def _serve(self, startup_info: StartupInfo, context: EngineContext) -> None:
        """Run the control loop, and let the constructor return once a replica is attached."""
        signal_task: asyncio.Task[None] | None = None

        async def signal_loaded() -> None:
            self._input_processor = await context.engine.get_input_processor()
            self._loaded.set_result((startup_info, context))

        def on_tick() -> None:
            nonlocal signal_task
            if context.engine.is_healthy and signal_task is None:
                signal_task = asyncio.create_task(signal_loaded())

        # Here a drain means that the supervisor has given up. It says why once the channel closes.
        await run_control_loop(context, self._control, lambda _: self._control.shutdown(), on_tick)

    def _stop_supervisor(self, supervisor: LocalProcess) -> StokerError:
        """Make the supervisor stop its children and exit, and return why the engine has stopped."""
        self._control.shutdown()
        # A supervisor that is still downloading does not notice that, so it is killed at once.
        # Its children die with it.
        is_cancelled_start = self._is_closing and not self._loaded.done()
        deadline = time.monotonic() + (0 if is_cancelled_start else EXIT_WAIT_SECONDS)
        while supervisor.receive_pending() and time.monotonic() < deadline:
            supervisor.channel.wait(0.05)
        error = (
            StokerError("The engine was shut down.")
            if self._is_closing
            else startup_error(supervisor)
        )
        if error is None:
            failure = self._failure_inspector.inspect(supervisor, False, None)
            error = StokerError(FailureReporter().report(failure, None, "the engine has stopped"))
        with self._lock:
            self._stop_reason = str(error)
        supervisor.kill()
        supervisor.close()
        deadline = time.monotonic() + EXIT_WAIT_SECONDS
        while not supervisor.reap() and time.monotonic() < deadline:
            time.sleep(0.005)
        return error


async def _fail_all_requests(engine: Engine, reason: str) -> None:
    await engine.drain(0, reason)
    await engine.handle_worker_lost(WorkerLost([], is_external=True, kind="killed"))
    await asyncio.sleep(0)  # Let the last submitted coroutines start, so that they are refused.
