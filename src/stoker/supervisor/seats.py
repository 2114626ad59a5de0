"""A place for a front, and what its present holder has been told and has answered."""

import time
from collections import deque
from dataclasses import dataclass, field

from stoker.control import Attach, Checked, Failure, Judged, Lost, Serving, Wire
from stoker.messages import StoreReport
from stoker.supervisor.crew import Crew
from stoker.supervisor.processes import Process
from stoker.supervisor.sites import Sites

JUDGING_SECONDS = 3  # A front that takes longer must not hold up a recovery.


@dataclass(eq=False)
class Case:
    """A crew's failure, until the fronts, which alone know the requests, have judged it."""

    crew: Crew
    failure: Failure
    awaited: int = 0
    answers: list[Judged] = field(default_factory=list)
    opened: float = field(default_factory=time.monotonic)

    @property
    def decided(self) -> bool:
        return not self.awaited or time.monotonic() > self.opened + JUDGING_SECONDS

    @property
    def judged(self) -> Judged | None:
        if not self.answers:
            return None
        return Judged(
            resumed=sum(answer.resumed for answer in self.answers),
            suspects=sum(answer.suspects for answer in self.answers),
            convicted=any(answer.convicted for answer in self.answers),
            advanced=any(answer.advanced for answer in self.answers),
            narrowed=any(answer.narrowed for answer in self.answers),
        )


class Seat:
    def __init__(self, number: int, host: Process | None = None) -> None:
        self.number, self.front = number, host
        self.serial: int | None = None  # Given with its Start.
        self.checked = False
        self._attached: dict[Crew, int] = {}  # The serial of the workers that it was given.
        self._unconfirmed = 0
        self._cases: deque[Case] = deque()
        self._shown: StoreReport | None = None

    @property
    def up(self) -> bool:
        return self.checked and bool(self._attached) and not self._unconfirmed

    def hear(self) -> None:
        while self.front and self.front.inbox:
            match self.front.inbox.popleft():
                case Checked():
                    self.checked = True
                case Serving():
                    self._unconfirmed -= 1
                case Judged() as judged:
                    case = self._cases.popleft()
                    case.answers.append(judged)
                    case.awaited -= 1

    def attach(self, crew: Crew, sites: Sites) -> None:
        if not (self.front and self.checked and crew.up) or self._attached.get(crew) == crew.serial:
            return
        assert crew.planned
        assert self.serial is not None
        self._attached[crew] = crew.serial
        for replica, leader in crew.leaders.items():
            facts, plan, pids = crew.planned.facts, crew.planned.plan, crew.pids(replica)
            attach = Attach(facts, plan, pids, replica, crew.fingerprint, crew.model_digest)
            sites.join(leader, Wire("front", self.serial), self.front, attach)
            self._unconfirmed += 1

    def show(self, report: StoreReport) -> None:
        """Only to a front that is seen to read, since a full channel would hold us up."""
        front = self.front
        reads = front and self.checked and not front.is_host and front.silence < JUDGING_SECONDS
        if front and reads and report is not self._shown:
            front.send(report)
            self._shown = report

    def tell(self, case: Case, lost: Lost) -> None:
        if self.front and self.checked:
            self.front.send(lost)
            self._cases.append(case)
            case.awaited += 1

    def vacate(self) -> None:
        for case in self._cases:
            case.awaited -= 1
        self.front, self.serial, self.checked = None, None, False
        self._attached, self._unconfirmed, self._cases = {}, 0, deque()
        self._shown = None
