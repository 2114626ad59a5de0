"""The process that the user starts. It owns the port, and keeps fronts and workers behind it."""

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

from stoker import __version__, log_relay, system
from stoker.checkpoint.dtype import dtype_needs_weights
from stoker.checkpoint.source import find_model
from stoker.config import Config
from stoker.control import FILES_CHANGED, Drain, Failure, Judged, Lost, Start
from stoker.errors import StokerError
from stoker.supervisor.crew import Crew
from stoker.supervisor.failure import Examiner
from stoker.supervisor.keeper import Keeper
from stoker.supervisor.listener import describe, listen
from stoker.supervisor.preflight import find_files, refusal
from stoker.supervisor.processes import Process, Watched, reap_orphans
from stoker.supervisor.report import Reporter
from stoker.supervisor.seats import Case, Seat
from stoker.supervisor.sites import Sites, ThisMachine
from stoker.supervisor.watch import Died, Stop, Watch

log = logging.getLogger(__name__)

# Restarts in a row that neither advance a stream nor narrow the suspects.
RESTART_BUDGET = 5
SETTLED_SECONDS = 60  # A process that served this long was not in a crash loop.
REST_SECONDS = 30  # Between tries past the budget, while others of its kind still serve.
GRACE_SECONDS = 3  # For the fronts to write their last replies.
EXIT_SECONDS = 1


@dataclass
class _Record:
    """How a crew or a seat has fared."""

    budget: int
    down_since: float | None = None
    up_since: float | None = None
    fruitless: int = 0
    rests_until: float = 0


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
        self._reporter, self._examiner = Reporter(), Examiner()
        self._sites = _open_sites(config)
        self._crews = Crew.all(config.parallel, self._sites)
        self._keeper = Keeper(config, config.store, self._sites) if config.store else None
        self._seats = [Seat(number) for number in range(config.parallel.fronts)]
        if isinstance(way_in, Process):
            self._seats = [Seat(0, way_in)]
        self._records: dict[Crew | Seat, _Record] = {
            # One event, such as the loss of a machine, may take each of a crew's holders in turn.
            **{crew: _Record(RESTART_BUDGET + len(crew.ranks) - 1) for crew in self._crews},
            **{seat: _Record(RESTART_BUDGET) for seat in self._seats},
        }
        self._commons = system.anonymous_file("stoker-commons")
        self._serials = itertools.count()
        self._cases: list[Case] = []
        self._dying: list[Watched] = []
        self._began = time.monotonic()
        self._may_load = self._has_served = False

    def run(self) -> None:
        system.allow_many_files()
        system.adopt_orphans()
        with ExitStack() as stack:
            stack.enter_context(closing(self._reporter.files))
            stack.enter_context(closing(self._sites))
            stack.callback(self._end_all)
            if self._listener:
                stack.enter_context(self._watch.signals())
            stack.enter_context(suppress(Stop))
            start = self._begin()
            while True:
                try:
                    self._advance(start)
                    self._poll()
                except Died as died:
                    self._recover(died)

    @property
    def _fronts(self) -> list[Process]:
        return [seat.front for seat in self._seats if seat.front]

    def _begin(self) -> Start:
        for seat in self._seats:
            seat.front = seat.front or Process.spawn("front")
        log.info("Stoker %s is loading %s", __version__, self._config.model.name)
        for crew in self._crews:
            crew.spawn()
        with self._watch.interruptible():
            start = find_files(self._config)
            for model, folder in zip(self._config.models, start.folders, strict=True):
                if dtype_needs_weights(model, Path(folder)):
                    find_model(model)
            return start

    def _advance(self, start: Start) -> None:
        now = time.monotonic()
        for seat in self._seats:
            if not self._watch.deadline and now >= self._records[seat].rests_until:
                self._fill(seat, start)
            seat.hear()
        for case in [case for case in self._cases if case.decided]:
            self._cases.remove(case)
            self._conclude(case.crew, case.failure, case.judged)
        for crew in self._crews:
            on_trial = any(case.crew is crew for case in self._cases)
            if not on_trial and now >= self._records[crew].rests_until:
                crew.advance(start, may_load=self._may_load)
        if not self._may_load and self._find_weights(start):
            self._advance(start)
        if self._keeper:
            self._keeper.advance(self._crews)
            for seat in self._seats:
                seat.show(self._keeper.report)
        if self._has_served or all(crew.up for crew in self._crews):
            for seat, crew in itertools.product(self._seats, self._crews):
                seat.attach(crew, self._sites)
            self._announce()

    def _fill(self, seat: Seat, start: Start) -> None:
        seat.front = seat.front or Process.spawn("front")
        if seat.serial is None:
            seat.serial = next(self._serials)
            descriptors = [self._commons, self._listener.fileno()] if self._listener else []
            start = structs.replace(start, seat=seat.number, serial=seat.serial)
            seat.front.send(start, descriptors)

    def _find_weights(self, start: Start) -> bool:
        """They may need downloading, which is worth it only once every other check has passed."""
        planned = [rank.planned for crew in self._crews for rank in crew.ranks]
        if all(planned) and all(seat.checked for seat in self._seats):
            self._reporter.plan = planned[0].plan if planned[0] else None
            if not self._config.model.dummy_weights:
                with self._watch.interruptible():
                    start.folders = [str(find_model(model)) for model in self._config.models]
            self._may_load = True
        return self._may_load

    def _announce(self) -> None:
        now = time.monotonic()
        if not all(seat.up for seat in self._seats if seat.checked):
            return
        if not self._has_served:
            assert self._reporter.plan
            log.info("%s; %s", self._reporter.plan.summary, _workers(self._crews))
            where = f" on {describe(self._listener, self._config.http)}" if self._listener else ""
            log.info("Ready in %.1f s%s", now - self._began, where)
            self._has_served = True
        for unit, record in self._records.items():
            if unit.up and record.up_since is None:
                if record.down_since is not None:
                    workers = _workers([unit] if isinstance(unit, Crew) else self._crews)
                    log.info("Serving again after %.2f s; %s", now - record.down_since, workers)
                record.up_since, record.down_since = now, None

    def _poll(self) -> None:
        working = [*self._fronts, *(each for crew in self._crews for each in crew.working)]
        everyone = [each for crew in self._crews for each in crew.processes]
        if self._keeper and self._keeper.process:
            working += self._keeper.working
            everyone.append(self._keeper.process)
        passed = self._watch.poll(working, everyone)
        for crew in self._crews:
            # Later than a silent rank is found, which is the likelier cause of a wait.
            crew.check_stuck(passed, self._watch.worker_stall_seconds + 1)
        self._dying = [process for process in self._dying if not process.reap()]
        reap_orphans([*working, *everyone, *self._dying])
        for front in self._fronts:
            front.pulse.report_dropped(log_relay.dropped_lines(), self._reporter.files.dropped)

    def _recover(self, died: Died) -> None:
        if died.process.is_host:
            raise Stop
        if self._keeper and died.process is self._keeper.process:
            self._discard(self._keeper.lose(died.hung))
            return
        if not self._has_served and (error := refusal(died.process)):
            raise error
        for seat in self._seats:
            if seat.front is died.process:
                self._lose_front(seat, seat.front, died.hung)
        for crew in self._crews:
            if died.process in crew.processes:
                self._lose_crew(crew, died)

    def _lose_front(self, seat: Seat, front: Process, hung: bool) -> None:
        seat.vacate()
        if self._watch.deadline:
            self._discard(front)
            if not self._fronts:
                raise Stop
        else:
            failure = self._examiner.examine(front, hung, None)
            self._discard(front)
            self._conclude(seat, failure, None)

    def _lose_crew(self, crew: Crew, died: Died) -> None:
        case = Case(crew, failure := crew.examine(died))
        worker = next((each for each in crew.workers if each.rank == failure.rank), None)
        for process in crew.disband(failure):
            self._discard(process)
        if not self._has_served:
            self._conclude(crew, failure, None)
        lost = Lost(
            failure.in_flight,
            failure.from_outside,
            failure.kind,
            crew.replicas,
            failure.rank or 0,
            worker.pid if worker else None,
        )
        for seat in self._seats:
            seat.tell(case, lost)
        self._cases.append(case)

    def _conclude(self, unit: Crew | Seat, failure: Failure, judged: Judged | None) -> None:
        if not self._has_served:
            raise StokerError(self._reporter.report(failure, None, "the server did not start"))
        record, now = self._records[unit], time.monotonic()
        settled = now - (record.up_since or now) > SETTLED_SECONDS
        fruitful = settled or (judged and (judged.advanced or judged.narrowed))
        record.up_since, record.down_since = None, now
        record.fruitless = 0 if fruitful else record.fruitless + 1
        outcome = f"starting a new {failure.role}"
        if isinstance(unit, Seat):
            outcome += "; its connections are lost"
        elif len(unit.ranks) > 1:
            first, last = unit.ranks[0].place.rank, unit.ranks[-1].place.rank
            outcome += f", and with it the workers of all ranks from {first} to {last}"
        peers = [each for other, each in self._records.items() if type(other) is type(unit)]
        down = all(peer.up_since is None for peer in peers)
        if failure.files_changed:
            record.rests_until = now + REST_SECONDS
            if down and all(now < p.rests_until or p.fruitless > p.budget for p in peers):
                report = self._reporter.report(failure, None, "the server exits")
                self._exit(report, f"{FILES_CHANGED}, and the server is exiting. See its log.")
            outcome = f"the others serve what was first loaded; next try in {REST_SECONDS} s"
        elif record.fruitless > record.budget:
            if down and all(peer.fruitless > peer.budget for peer in peers):
                self._give_up(failure, record.budget)
            record.rests_until = now + REST_SECONDS
            outcome = f"restarts do not help, so the others serve; next try in {REST_SECONDS} s"
        log.error("%s", self._reporter.report(failure, judged, outcome))

    def _exit(self, report: str, reason: str) -> NoReturn:
        """End the clients' requests with `reason`, and the server with `report`."""
        self._drain(0, reason)
        fronts = self._fronts
        with suppress(Stop):
            while fronts:
                try:
                    self._watch.poll(fronts)
                except Died as died:
                    fronts = [front for front in fronts if front is not died.process]
        raise StokerError(report)

    def _give_up(self, failure: Failure, restarts: int) -> NoReturn:
        outcome = f"{restarts} restarts in a row did not help, so the server exits"
        report = self._reporter.report(failure, None, outcome)
        self._exit(report, "The model's worker keeps failing, and the server is exiting.")

    def _on_signal(self, number: signal.Signals) -> None:
        again = self._watch.deadline is not None
        if number in system.USER_SIGNALS:
            log.info("Ignoring %s; SIGTERM stops the server", number.name)
            return
        if again and number == signal.SIGHUP:  # A terminal that closes sends it more than once.
            return
        seconds = 0 if again else self._config.http.shutdown_seconds
        if not self._has_served or not self._fronts:
            log.info("Stopping on %s", number.name)
            raise Stop
        log.info("Stopping on %s; running requests have %g s to finish", number.name, seconds)
        self._drain(seconds, "The server is shutting down.")

    def _drain(self, seconds: float, reason: str) -> None:
        for front in self._fronts:
            front.send(Drain(seconds, reason))
        deadline = time.monotonic() + seconds + GRACE_SECONDS
        self._watch.deadline = min(deadline, self._watch.deadline or deadline)

    def _discard(self, process: Watched) -> None:
        # It is not waited for: one stuck in the kernel may never die.
        process.kill()
        process.close()
        self._dying.append(process)

    def _end_all(self) -> None:
        for process in [*self._fronts, *(each for crew in self._crews for each in crew.processes)]:
            self._discard(process)
        if self._keeper and self._keeper.process:
            self._keeper.flush()
            self._keeper.process.kill()  # And not waited for again.
        deadline = time.monotonic() + EXIT_SECONDS
        while not all(process.reap() for process in self._dying) and time.monotonic() < deadline:
            time.sleep(0.01)


def _open_sites(config: Config) -> Sites:
    if config.parallel.backend != "ray":
        return ThisMachine(config.parallel)
    from stoker.supervisor.cluster.sites import Cluster

    return Cluster(config)


def _workers(crews: list[Crew]) -> str:
    workers = [worker for crew in crews for worker in crew.workers]
    if len(workers) == crews[0].ranks[0].place.layout.ranks == 1:
        return f"the worker is pid {workers[0].pid}"
    return ", ".join(f"rank {worker.rank} is pid {worker.pid}" for worker in workers)
