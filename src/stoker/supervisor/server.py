"""The process that the user starts. It owns the port, and keeps a front and a worker behind it."""

import logging
import os
import signal
import socket
import time
from contextlib import nullcontext, suppress
from typing import NoReturn, TypeVar

from stoker import __version__, messages, system
from stoker.checkpoint.source import find_model
from stoker.config import Config
from stoker.errors import StokerError
from stoker.messages import Judged, Planned, Start
from stoker.supervisor.failure import Failure, examine
from stoker.supervisor.listener import describe, listen
from stoker.supervisor.preflight import find_files, refusal
from stoker.supervisor.processes import Process, Role
from stoker.supervisor.report import Reporter
from stoker.supervisor.watch import Died, Stop, Watch

log = logging.getLogger(__name__)

T = TypeVar("T")

# Restarts in a row that neither advance a stream nor narrow the suspects.
RESTART_BUDGET = 5
SETTLED_SECONDS = 60  # A process that served this long was not in a crash loop.
GRACE_SECONDS = 3  # For the front to write its last replies.
EXIT_SECONDS = 1


def serve(config: Config) -> int:
    with listen(config.http) as listener:
        Supervisor(config, listener).run()
    return 0


class Supervisor:
    def __init__(self, config: Config, way_in: socket.socket | Process) -> None:
        """Requests come through a listener, for fronts of our own, or from a host program."""
        self._config = config
        self._listener = way_in if isinstance(way_in, socket.socket) else None
        self._watch = Watch(config.stall_seconds, self._on_signal)
        self._reporter = Reporter()
        self._live: dict[Role, Process] = {"front": way_in} if isinstance(way_in, Process) else {}
        self._dying: list[Process] = []
        self._start: Start | None = None
        self._planned: Planned | None = None
        self._loaded = False
        self._ready_since: float | None = None
        self._has_served = False
        self._fruitless = 0
        self._oom_kills = system.oom_kills()

    def run(self) -> None:
        try:
            with self._watch.signals() if self._listener else nullcontext(), suppress(Stop):
                while True:
                    try:
                        self._bring_up()
                        while True:
                            self._poll()
                    except Died as died:
                        self._recover(died)
        finally:
            self._end_all()

    def _bring_up(self) -> None:
        """Start whatever is missing: at first everything, and later what a failure took."""
        began, config = time.monotonic(), self._config
        roles: tuple[Role, ...] = ("weight holder", "front")
        new = {role: Process.spawn(role) for role in roles if role not in self._live}
        self._live |= new
        if self._start is None:
            new = dict(self._live)  # With a host, if there is one.
            log.info("Stoker %s is loading %s", __version__, config.model.name)
            with self._watch.interruptible():
                self._start = find_files(config)
        listener = [self._listener.fileno()] if self._listener else []
        for process in new.values():
            process.send(self._start, listener * (process.role == "front"))
        if "front" in new:
            self._expect("front", messages.Checked)
        planned = self._load(self._start)
        self._fork(planned)

        self._ready_since = time.monotonic()
        seconds, pid = self._ready_since - began, self._live["worker"].pid
        if self._has_served:
            log.info("Serving again after %.2f s; the worker is pid %s", seconds, pid)
        else:
            log.info("%s; the worker is pid %s", planned.plan.summary, pid)
            where = f" on {describe(self._listener, config.http)}" if self._listener else ""
            log.info("Ready in %.1f s%s", seconds, where)
        self._has_served = True

    def _load(self, start: Start) -> Planned:
        """Each step is taken once, though another process's death may make us come back."""
        holder = self._live["weight holder"]
        if self._planned is None:
            self._planned = self._expect("weight holder", Planned)
            self._reporter.plan = self._planned.plan
            if not (self._has_served or self._config.model.dummy_weights):
                with self._watch.interruptible():
                    start.folders = [str(find_model(model)) for model in self._config.models]
            holder.send(messages.Load(start.folders))
        if not self._loaded:
            self._expect("weight holder", messages.Loaded)
            self._loaded = True
        return self._planned

    def _fork(self, planned: Planned) -> None:
        holder, worker = self._live["weight holder"], Process("worker")
        self._live["worker"] = worker
        holder.send(messages.Fork(), worker.ties)
        # No other death may cut this wait short, or the answer would be taken for the next one's.
        pid = self._watch.expect(holder, messages.Forked).pid
        worker.began(pid)
        self._expect("worker", messages.Ready)
        connection = worker.channel.descriptor()
        self._live["front"].send(messages.Attach(planned.facts, planned.plan, pid), [connection])
        os.close(connection)
        self._expect("front", messages.Serving)

    def _expect(self, role: Role, kind: type[T]) -> T:
        return self._watch.expect(self._live[role], kind, self._live.values())

    def _poll(self) -> None:
        live = self._live
        self._watch.poll([live["front"], live["worker"]], [live["weight holder"]])
        self._dying = [process for process in self._dying if not process.reap()]

    def _recover(self, died: Died) -> None:
        holder = self._live.get("weight holder")
        if died.process.is_host or (self._watch.deadline and died.process.role == "front"):
            raise Stop
        if not self._has_served and (error := refusal(died.process)):
            raise error
        failure = examine(died.process, died.hung, holder, self._oom_kills)
        if failure.role == "worker" and holder and not holder.listen():
            # The worker only died with its parent.
            failure = examine(holder, False, None, self._oom_kills)
        self._oom_kills = system.oom_kills()
        self._discard(failure.role)
        if failure.role != "worker" and (worker := self._live.get("worker")):
            worker.kill()
            self._discard("worker")
        if not self._has_served:
            raise StokerError(self._reporter.report(failure, None, "the server did not start"))

        judged = self._tell_front(failure)
        settled = time.monotonic() - (self._ready_since or time.monotonic()) > SETTLED_SECONDS
        self._ready_since = None
        fruitful = settled or (judged and (judged.advanced or judged.narrowed))
        self._fruitless = 0 if fruitful else self._fruitless + 1
        if self._fruitless > RESTART_BUDGET:
            self._give_up(failure)
        outcome = f"starting a new {failure.role}"
        outcome += "; its connections are lost" if failure.role == "front" else ""
        log.error("%s", self._reporter.report(failure, judged, outcome))

    def _tell_front(self, failure: Failure) -> Judged | None:
        """Only the front knows the requests. Should it fail too, the next wait finds that out."""
        if front := self._live.get("front"):
            front.send(messages.Lost(failure.in_flight, failure.from_outside, failure.kind))
            with suppress(Died):
                return self._watch.expect(front, Judged)
        return None

    def _give_up(self, failure: Failure) -> NoReturn:
        outcome = f"{RESTART_BUDGET} restarts in a row did not help, so the server exits"
        report = self._reporter.report(failure, None, outcome)
        if front := self._live.get("front"):
            self._drain(0, "The model's worker keeps failing, and the server is exiting.")
            with suppress(Died, Stop):
                while True:
                    self._watch.poll([front])
        raise StokerError(report)

    def _on_signal(self, number: signal.Signals) -> None:
        again = self._watch.deadline is not None
        seconds = 0 if again else self._config.http.shutdown_seconds
        if not self._has_served or "front" not in self._live:
            log.info("Stopping on %s", number.name)
            raise Stop
        log.info("Stopping on %s; running requests have %g s to finish", number.name, seconds)
        self._drain(seconds, "The server is shutting down.")

    def _drain(self, seconds: float, reason: str) -> None:
        self._live["front"].send(messages.Drain(seconds, reason))
        deadline = time.monotonic() + seconds + GRACE_SECONDS
        self._watch.deadline = min(deadline, self._watch.deadline or deadline)

    def _discard(self, role: Role) -> None:
        # It is not waited for: one stuck in the kernel may never die.
        process = self._live.pop(role)
        process.close()
        self._dying.append(process)
        if role == "weight holder":
            self._planned, self._loaded = None, False

    def _end_all(self) -> None:
        for role in list(self._live):
            self._live[role].kill()
            self._discard(role)
        deadline = time.monotonic() + EXIT_SECONDS
        while not all(process.reap() for process in self._dying) and time.monotonic() < deadline:
            time.sleep(0.01)
