"""A leader's connections to the fronts. One that stalls or dies holds up no other."""

import socket
from collections import Counter, defaultdict

from msgspec import structs

from stoker.channel import Closed, Courier
from stoker.messages import FRONT_SHIFT, Abort, Output, Stepped, ToReplica, Work
from stoker.replica.replica import Replica


class Fronts:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.channels: dict[int, Courier[ToReplica]] = {}  # By serial.

    def connect(self, serial: int, descriptor: int) -> None:
        self.channels[serial] = Courier(socket.socket(fileno=descriptor), ToReplica)

    def listen(self, readable: set[int]) -> None:
        for serial, channel in list(self.channels.items()):
            try:
                for message in channel.pending() if channel.fileno() in readable else ():
                    self._replica.take(message)
            except Closed:
                self.channels.pop(serial).close()
                numbers = self._replica.numbers
                self._replica.take(Abort([n for n in numbers if n >> FRONT_SHIFT == serial]))

    def tell(self, outputs: list[Output]) -> None:
        work = self._replica.report()
        steps: dict[int, Stepped] = defaultdict(
            lambda: Stepped([], Work(work.running, work.waiting, work.cache_usage))
        )
        for output in outputs:
            steps[output.id >> FRONT_SHIFT].outputs.append(output)
        for number in work.started:
            steps[number >> FRONT_SHIFT].work.started.append(number)
        for number in self._replica.scheduler.take_preempted():
            steps[number >> FRONT_SHIFT].work.preempted.append(number)
        for prefill in work.prefills:
            steps[prefill.id >> FRONT_SHIFT].work.prefills.append(prefill)
        # The step itself is counted by one front, so that their metrics add up.
        for serial in [each for each in (*steps, *self.channels) if each in self.channels][:1]:
            own = steps[serial].work
            steps[serial].work = structs.replace(
                work, started=own.started, prefills=own.prefills, preempted=own.preempted
            )
        running = Counter(each.number >> FRONT_SHIFT for each in self._replica.scheduler.running)
        for serial, step in steps.items():
            step.work.running, step.work.prefill_seconds = running[serial], work.seconds
            if channel := self.channels.get(serial):
                channel.post(step)
