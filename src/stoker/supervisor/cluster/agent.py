"""One rank's hands on its machine: it starts the processes there and relays all that they say."""

import threading
import time
from dataclasses import dataclass

from stoker import logs
from stoker.channel import Channel, Closed, wait_for
from stoker.control import Fork, Forked
from stoker.supervisor.cluster import orders
from stoker.supervisor.cluster.handshake import SECONDS, Door, dial, insist_on_life
from stoker.supervisor.cluster.orders import ToAgent
from stoker.supervisor.failure import Examiner
from stoker.supervisor.processes import Process

SIGNS_SECONDS = 0.1


@dataclass(eq=False)
class _Relay:
    process: Process
    far: Channel[ToAgent]
    signed: float = 0


class Agent:
    """It lasts as long as its holder of weights."""

    def __init__(self, host: str, key: bytes, rank: int) -> None:
        self._door, self._key, self._rank = Door(host, key), key, rank
        self.address = self._door.address
        self._examiner = Examiner()
        self._relays: list[_Relay] = []
        self._workers: dict[int, Process] = {}  # By serial, until their pids are known.
        self._dying: list[Process] = []
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        """Should this thread end, Linux ends the holder, and so the worker."""
        with logs.relayed():
            self._serve_all()

    def _serve_all(self) -> None:
        try:
            self._holder = Process.spawn("weight holder", self._rank)
            self._relay(self._holder, orders.HOLDER_TICKET, None)
            while self._relays:
                near = [relay.process.channel for relay in self._relays]
                wait_for([*near, *(relay.far for relay in self._relays)], SIGNS_SECONDS)
                for relay in list(self._relays):
                    try:
                        self._serve(relay)
                    except Closed:
                        self._end(relay)
                self._dying = [process for process in self._dying if not process.reap()]
        finally:
            for relay in list(self._relays):
                self._end(relay)

    def _relay(self, process: Process, ticket: int, seconds: float | None) -> None:
        connection = insist_on_life(self._door.take(ticket, seconds), orders.SILENT_MACHINE_SECONDS)
        self._relays.append(_Relay(process, Channel(connection, ToAgent)))

    def _serve(self, relay: _Relay) -> None:
        process, far = relay.process, relay.far
        alive, hung = process.listen(), False
        while process.inbox:
            message = process.inbox.popleft()
            if isinstance(message, Forked):
                self._workers.pop(message.serial).began(message.pid)
            far.send(message)
        for order in far.pending():
            if isinstance(order, orders.Hand):
                self._hand(process, order)
            elif isinstance(order, orders.AskSpans):
                far.send(orders.Signs(process.vitals, process.in_flight))
            elif isinstance(order, orders.Examine):
                process.silence, hung = order.silence, alive
            else:
                process.send(order)
        if hung or not alive:
            if process.last_words:
                far.send(process.last_words)
            far.send(orders.Findings(self._examiner.examine(process, hung, self._holder)))
            raise Closed
        if time.monotonic() > relay.signed + SIGNS_SECONDS:
            relay.signed = time.monotonic()
            far.send(orders.Signs(process.vitals))

    def _hand(self, process: Process, order: orders.Hand) -> None:
        if isinstance(order.message, Fork):
            worker = self._workers[order.message.serial] = Process("worker", rank=self._rank)
            self._relay(worker, order.ticket, SECONDS)
            process.send(order.message, worker.ties)
            return
        ticket = order.ticket
        with dial(order.dial, self._key, ticket) if order.dial else self._door.take(ticket) as wire:
            process.send(order.message, [wire.fileno()])

    def _end(self, relay: _Relay) -> None:
        self._relays.remove(relay)
        relay.far.close()
        relay.process.kill()
        relay.process.close()
        self._dying.append(relay.process)
