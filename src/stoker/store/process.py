"""The only process that touches the store's disks.

One that is stuck in a file system may be unkillable, so it holds nothing but its channels: no
port, no weights, and not even the log, whose reader would wait for it.
"""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

import msgspec

from stoker import system
from stoker.channel import Closed
from stoker.child import Link
from stoker.control import Note, OpenStore, Settled, Start, Wire
from stoker.errors import UsageError
from stoker.pulse import Phase
from stoker.store import ucm
from stoker.store.session import Session
from stoker.store.tiers import Tiers

log = logging.getLogger(__name__)

TICK_SECONDS = 0.2
FLUSH_SECONDS = 0.9  # At the exit. The supervisor waits little longer.

_News = Note | Settled | BaseException


class _Forward(logging.Handler):
    def __init__(self, news: SimpleQueue[_News]) -> None:
        super().__init__()
        self._news = news

    def emit(self, record: logging.LogRecord) -> None:
        self._news.put(Note(record.levelno, record.getMessage().encode(errors="replace").decode()))


def main(_: Start, link: Link) -> None:
    system.name_process("stoker-store")
    system.volunteer_for_oom_kill()
    news = SimpleQueue[_News]()
    logging.getLogger("stoker").handlers = [_Forward(news)]
    threading.excepthook = lambda failure: news.put(failure.exc_value or SystemExit())
    order = link.expect(OpenStore)
    tiers = Tiers(order.so_far)
    if order.settings.unread:
        threading.Thread(target=_settle, args=(order.settings.unread, news), daemon=True).start()
    else:
        tiers.open(order.settings, order.spare)
    sessions: list[Session] = []
    with suppress(Closed):
        _serve(link, tiers, order.spare, sessions, news)
    deadline = time.monotonic() + FLUSH_SECONDS
    _linger(lambda: any(session.open for session in sessions), deadline)
    _linger(lambda: any(disk.writing for disk in tiers.disks), deadline)
    for disk in tiers.disks:
        disk.close()
    _linger(lambda: any(disk.writing for disk in tiers.disks), deadline)


def _serve(
    link: Link, tiers: Tiers, spare: int, sessions: list[Session], news: SimpleQueue[_News]
) -> None:
    told = b""
    while True:
        link.pulse.enter(Phase.SERVING)
        for message in link.control.pending():
            assert isinstance(message, Wire), message
            connection = socket.socket(fileno=link.control.descriptor())
            sessions[:] = [*(each for each in sessions if each.open), Session(connection, tiers)]
        while not news.empty():
            if isinstance(item := news.get(), BaseException):
                raise item
            link.control.send(item)
            if isinstance(item, Settled):
                tiers.open(item.settings, spare)
        for disk in tiers.disks:
            disk.watch()
        if told != (told := msgspec.msgpack.encode(tiers.report)):
            link.control.send(tiers.report)
        link.control.wait(TICK_SECONDS)


def _settle(path: str, news: SimpleQueue[_News]) -> None:
    try:
        notices: list[str] = []
        news.put(Settled(ucm.read(path, notices, patient=True)))
        for notice in notices:
            log.warning("%s", notice)
    except UsageError as error:
        log.error("Serving without the KV store: %s", error)


def _linger(busy: Callable[[], bool], deadline: float) -> None:
    while busy() and time.monotonic() < deadline:
        time.sleep(0.005)
