"""The KV store's process, the only one that touches the store's disks.

A process that is stuck in a file system may be unkillable. So this one holds nothing but its
channels and any transfer port: no weights, and not even the log's pipe, whose reader would wait.
"""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

import msgspec

from stoker import system
from stoker.errors import UsageError
from stoker.ipc.channel import ChannelClosed
from stoker.ipc.child import SupervisorLink
from stoker.ipc.control_messages import PassFd, StartupInfo
from stoker.ipc.heartbeat import Phase
from stoker.ipc.store_messages import LogMessage, OpenStore, StoreConfigured
from stoker.kv_store.protocol import Missing
from stoker.kv_store.session import Session
from stoker.kv_store.settings import read_ucm_file
from stoker.kv_store.tiers import TieredStore
from stoker.kv_store.transfer.server import TransferServer

log = logging.getLogger(__name__)

TICK_SECONDS = 0.2
FLUSH_SECONDS = 0.9  # For pending writes at exit. The supervisor waits only a little longer.

# What other threads hand to the main thread, which alone talks to the supervisor.
_Event = LogMessage | StoreConfigured | BaseException


class _ForwardingHandler(logging.Handler):
    """Queues log records, to be sent to the supervisor."""

    def __init__(self, events: SimpleQueue[_Event]) -> None:
        super().__init__()
        self._events = events

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage().encode(errors="replace").decode()
        self._events.put(LogMessage(record.levelno, text))


def main(_: StartupInfo, link: SupervisorLink) -> None:
    """Open the store, serve the ranks until the supervisor disconnects, and then flush."""
    system.set_process_name("stoker-store")
    system.prefer_oom_kill()
    events = SimpleQueue[_Event]()
    logging.getLogger("stoker").handlers = [_ForwardingHandler(events)]
    threading.excepthook = lambda failure: events.put(failure.exc_value or SystemExit())
    command = link.expect(OpenStore)
    store = TieredStore(command.previous_report)
    if ucm_path := command.config.pending_ucm_file:
        threading.Thread(target=_wait_for_ucm_file, args=(ucm_path, events), daemon=True).start()
    else:
        store.open(command.config, command.available_bytes)
    sessions: list[Session] = []
    transfer = command.config.transfer
    if transfer and transfer.sends and transfer.port_secret:
        ask_drivers = partial(_ask_drivers, sessions, command.driver_ranks)
        server = TransferServer(store, store.report.transfers, ask_drivers)
        server.start(socket.socket(fileno=link.control.take_fd()), transfer.port_secret)
    with suppress(ChannelClosed):
        _serve(link, store, command.available_bytes, sessions, events)
    _flush(store, sessions)


def _serve(
    link: SupervisorLink,
    store: TieredStore,
    available_bytes: int,
    sessions: list[Session],
    events: SimpleQueue[_Event],
) -> None:
    """Add each new connection to `sessions`, check the disks, and report to the supervisor."""
    last_report = b""
    while True:
        link.heartbeat.set_phase(Phase.SERVING)
        for message in link.control.receive_pending():
            assert isinstance(message, PassFd), message
            sessions[:] = [session for session in sessions if session.is_open]
            connection = socket.socket(fileno=link.control.take_fd())
            sessions.append(Session(connection, store, message.peer_id))
        while not events.empty():
            event = events.get()
            if isinstance(event, BaseException):
                raise event
            link.control.send(event)
            if isinstance(event, StoreConfigured):
                store.open(event.config, available_bytes)
        for disk in store.disks:
            disk.check_health()
        report = msgspec.msgpack.encode(store.report)
        if report != last_report:
            last_report = report
            link.control.send(store.report)
        link.control.wait(TICK_SECONDS)


def _ask_drivers(sessions: list[Session], driver_ranks: list[int], missing: Missing) -> None:
    """Ask each replica to save these blocks, if its prefix cache has them."""
    for session in list(sessions):
        if session.rank in driver_ranks:
            session.ask_to_save(missing)


def _wait_for_ucm_file(path: str, events: SimpleQueue[_Event]) -> None:
    """Read a UCM file that timed out at start-up, however long that takes."""
    try:
        notices: list[str] = []
        events.put(StoreConfigured(read_ucm_file(path, notices, timeout_seconds=None)))
        for notice in notices:
            log.warning("%s", notice)
    except UsageError as error:
        log.error("Serving without the KV store: %s", error)


def _flush(store: TieredStore, sessions: list[Session]) -> None:
    """Write what the ranks have sent and release the quotas, within FLUSH_SECONDS."""
    deadline = time.monotonic() + FLUSH_SECONDS

    def wait_while(is_busy: Callable[[], bool]) -> None:
        while is_busy() and time.monotonic() < deadline:
            time.sleep(0.005)

    wait_while(lambda: any(session.is_open for session in sessions))
    wait_while(lambda: any(disk.is_writing for disk in store.disks))
    for disk in store.disks:
        disk.close()
    wait_while(lambda: any(disk.is_writing for disk in store.disks))
