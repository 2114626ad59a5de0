"""The supervisor's state for each API server: its process, replicas and unanswered failures."""

import time
from collections import deque
from dataclasses import dataclass, field

from blake3 import blake3

from stoker.ipc.call_messages import AnnouncementApplied, Call
from stoker.ipc.control_messages import (
    ApiKeys,
    ApiServerChecked,
    AttachReplica,
    PassFd,
    Peer,
    ProcessFailure,
    RecoveryReport,
    ReplicaAttached,
    WorkerLost,
)
from stoker.ipc.store_messages import StoreReport
from stoker.supervisor.announcer import Announcer, Subscriber
from stoker.supervisor.calls import CallServer
from stoker.supervisor.executor import Executor
from stoker.supervisor.process import LocalProcess
from stoker.supervisor.worker_group import WorkerGroup

REPLY_SECONDS = 3  # An API server that takes longer to reply must not hold up a recovery.


@dataclass(eq=False)
class PendingFailure:
    """A worker group's failure that awaits each API server's RecoveryReport.

    Only the API servers know the requests, and so whether a restart is likely to help.
    """

    group: WorkerGroup
    failure: ProcessFailure
    num_awaited: int = 0
    reports: list[RecoveryReport] = field(default_factory=list)
    created_at: float = field(default_factory=time.monotonic)

    @property
    def is_resolved(self) -> bool:
        """Whether every API server has replied, or the time for that has run out."""
        return not self.num_awaited or time.monotonic() > self.created_at + REPLY_SECONDS

    def merge_reports(self) -> RecoveryReport | None:
        """Combine the API servers' reports into one, or return None if none has replied."""
        if not self.reports:
            return None
        return RecoveryReport(
            num_resumed=sum(report.num_resumed for report in self.reports),
            num_suspects=sum(report.num_suspects for report in self.reports),
            rejected_poison=any(report.rejected_poison for report in self.reports),
            made_progress=any(report.made_progress for report in self.reports),
            narrowed_suspects=any(report.narrowed_suspects for report in self.reports),
        )


class ApiServerSlot:
    """One of the `--api-server-count` API servers. The slot stays when its process is replaced."""

    def __init__(self, index: int, calls: CallServer, announcer: Announcer) -> None:
        self.index = index
        self.process: LocalProcess | None = None
        self._calls = calls
        self._announcer = announcer
        self._subscriber: Subscriber | None = None
        self.instance_id: int | None = None  # None until the process has its StartupInfo.
        self.is_checked = False  # Whether it has sent ApiServerChecked.
        # For each group, whether it was up when last attached, and which start or stop that was.
        self._attached: dict[WorkerGroup, tuple[bool, int]] = {}
        self._num_unconfirmed = 0  # AttachReplica messages that it has not answered.
        self._pending_failures: deque[PendingFailure] = deque()
        self._last_sent: dict[type, StoreReport | ApiKeys] = {}

    @property
    def is_up(self) -> bool:
        return self.is_checked and bool(self._attached) and not self._num_unconfirmed

    def handle_messages(self) -> None:
        while self.process and self.process.inbox:
            match self.process.inbox.popleft():
                case ApiServerChecked():
                    self.is_checked = True
                    self._subscriber = self._announcer.subscribe(self.process)
                case Call() as call:
                    self._calls.start(self.process, call)
                case AnnouncementApplied() if self._subscriber:
                    self._subscriber.unconfirmed = None
                case ReplicaAttached():
                    self._num_unconfirmed -= 1
                case RecoveryReport() as report:
                    pending = self._pending_failures.popleft()
                    pending.reports.append(report)
                    pending.num_awaited -= 1

    def attach(self, group: WorkerGroup, executor: Executor) -> None:
        """Connect the API server to the group's drivers, or tell it that they were stopped."""
        planned = group.planned
        if not (self.process and self._subscriber and planned):
            return
        if not self._attached and not self._subscriber.is_current:
            return  # A new API server takes requests once it has a replica.
        state = (True, group.generation) if group.is_up else (False, group.num_stops)
        if not (group.is_up or group.is_stopped) or self._attached.get(group) == state:
            return
        assert self.instance_id is not None
        self._attached[group] = state
        for replica in group.replicas:
            attach = AttachReplica(
                planned.model_info,
                planned.plan,
                group.worker_pids(replica) if group.is_up else [],
                replica,
                group.fingerprint,
                group.model_digest,
                blake3(b"".join(rank.kv_digest for rank in group.ranks)).hexdigest(),
            )
            if group.is_up:
                to_driver = PassFd(Peer.API_SERVER, self.instance_id)
                executor.connect(group.drivers[replica], to_driver, self.process, attach)
            else:
                self.process.send(attach)
            self._num_unconfirmed += 1

    def send_if_new(self, message: StoreReport | ApiKeys) -> None:
        """Send a message once, but not while the API server stalls: a full channel would block."""
        process = self.process
        if not process or not self.is_checked or process.is_embedding_program:
            return
        is_new = message is not self._last_sent.get(type(message))
        if is_new and process.stalled_seconds < REPLY_SECONDS:
            process.send(message)
            self._last_sent[type(message)] = message

    def send_worker_lost(self, message: WorkerLost, pending: PendingFailure) -> None:
        """Tell the API server of a failure. Its reply is added to `pending`."""
        if self.process and self.is_checked:
            self.process.send(message)
            self._pending_failures.append(pending)
            pending.num_awaited += 1

    def clear(self) -> None:
        """Forget a process that has died, and stop waiting for its replies."""
        for pending in self._pending_failures:
            pending.num_awaited -= 1
        if self._subscriber:
            self._announcer.unsubscribe(self._subscriber)
        self._subscriber = None
        self.process = None
        self.instance_id = None
        self.is_checked = False
        self._attached.clear()
        self._num_unconfirmed = 0
        self._pending_failures.clear()
        self._last_sent.clear()
