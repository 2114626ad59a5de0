"""The worker: take messages, step and send tokens. It may die at any moment, and lose nothing."""

import select
import signal
import socket

from stoker import system
from stoker.channel import Channel, Closed
from stoker.child import Link
from stoker.messages import Ready, Stepped, ToReplica
from stoker.pulse import IDLE_TICK_SECONDS, Phase, Pulse
from stoker.replica.replica import Replica
from stoker.replica.startup import Prepared


def main(prepared: Prepared, link: Link) -> None:
    signal.set_wakeup_fd(-1)
    system.name_process("stoker-worker")
    system.allow_many_files()  # Each sequence with a grammar has a socket.
    system.volunteer_for_oom_kill()
    link.pulse.enter(Phase.WARMING_UP)
    replica = prepared.start(link.pulse)
    replica.warm_up()

    ours, theirs = socket.socketpair()
    with theirs:
        link.control.send(Ready(), [theirs.fileno()])
    try:
        _serve(replica, Channel(ours, ToReplica, while_blocked=link.pulse.tick), link.pulse)
    except Closed:
        # The front has gone. Staying leaves the supervisor one death to report, the right one.
        while True:
            _wait(link.control.fileno(), link.pulse)
            link.control.pending()


def _serve(replica: Replica, front: Channel[ToReplica], pulse: Pulse) -> None:
    while True:
        was_busy = replica.busy
        for message in front.pending():
            replica.take(message)
        if replica.busy:
            for outputs in replica.step():
                front.send(Stepped(outputs, replica.report()))
        elif was_busy:
            front.send(Stepped([], replica.report()))
        else:
            _wait(front.fileno(), pulse)


def _wait(descriptor: int, pulse: Pulse) -> None:
    pulse.enter(Phase.WAITING)
    select.select([descriptor], [], [], IDLE_TICK_SECONDS)
