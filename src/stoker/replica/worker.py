"""The worker: take messages, step and send tokens. It may die at any moment, and lose nothing."""

import signal
import socket
from typing import Any, NoReturn

from stoker import system
from stoker.channel import Channel, Closed, Courier, wait_for
from stoker.child import Link
from stoker.control import Announce, Meet, Ready, Wire
from stoker.ops.interface.groups import Meeting
from stoker.pulse import IDLE_TICK_SECONDS, Phase
from stoker.replica.fronts import Fronts
from stoker.replica.orders import Install, Order, Save
from stoker.replica.peers import Peers
from stoker.replica.replica import Replica
from stoker.replica.runner import Runner
from stoker.replica.startup import Prepared
from stoker.replica.transfers import Transfers
from stoker.replica.vault import Vault


def main(prepared: Prepared, vault: Vault | None, link: Link) -> None:
    signal.set_wakeup_fd(-1)
    system.name_process("stoker-worker")
    system.allow_many_files()
    system.volunteer_for_oom_kill()
    link.pulse.enter(Phase.WARMING_UP)
    try:
        if vault:
            vault.furnish(link.pulse)
        _work(prepared, link)
    except Closed:
        # Another rank has gone. Staying leaves the supervisor one death to report, the right one.
        with link.pulse.awaiting(range(prepared.config.parallel.ranks)):
            while True:
                link.pulse.be_patient()
                link.control.wait(IDLE_TICK_SECONDS)
                link.control.pending()
    except Exception as error:
        if prepared.model.ops.card.is_out_of_memory(error):
            raise MemoryError(str(error).partition(". If ")[0]) from error  # The rest is advice.
        raise


def _work(prepared: Prepared, link: Link) -> NoReturn:
    prepared.open_caches(link.pulse)
    peers, meet = _meet(prepared, link)
    transfers = prepared.transfers(meet.digests, peers)
    if not peers.place.leads:
        link.control.send(Ready())
        _follow(prepared.runner(peers), transfers, peers, link)
    replica = prepared.lead(link.pulse, peers, transfers)
    replica.shrink(prepared.plan.step_tokens >> meet.shortages)
    replica.warm_up()
    link.control.send(Ready())
    _serve(replica, transfers, peers, link)


def _meet(prepared: Prepared, link: Link) -> tuple[Peers, Meet]:
    share, control = prepared.model.share, link.control
    wires: dict[int, Courier[Order]] = {}
    memories: dict[str, int] = {}
    while isinstance(wire := control.receive(), Wire):
        if wire.to == "rank":
            wires[wire.number] = Courier(socket.socket(fileno=control.descriptor()), Order)
        else:
            memories[wire.to] = control.descriptor()
    assert isinstance(wire, Meet), wire
    heard: dict[str, bytes] = {}

    def hear(key: str) -> bytes:
        while key not in heard:
            heard.update((m.key, m.value) for m in control.pending() if isinstance(m, Announce))
            link.pulse.be_patient()
            control.wait(IDLE_TICK_SECONDS * (key not in heard))
        return heard[key]

    def meeting(name: str, ranks: range) -> Meeting:
        return Meeting(
            ranks,
            share.place.rank,
            memories.get(name),
            crowded=prepared.crowded,
            address=prepared.post.address,
            announce=lambda key, value: control.send(Announce(key, value)),
            hear=hear,
        )

    if len(share.place.team) > 1:
        share.team = prepared.model.ops.group(meeting("team", share.place.team))
    if share.lockstep:
        everyone = range(share.place.layout.ranks)
        share.everyone = prepared.model.ops.group(meeting("everyone", everyone))
    return Peers(share.place, link.pulse, wires), wire


def _follow(runner: Runner, transfers: Transfers | None, peers: Peers, link: Link) -> NoReturn:
    while True:
        order = peers.next_order()
        if order and not isinstance(order, Save | Install):
            runner.follow(order, peers)
        elif transfers:
            _take_wires(link, transfers)
            if isinstance(order, Save):
                transfers.save(order)
            elif isinstance(order, Install):
                transfers.install(order)
            transfers.flush()
            link.pulse.tick()


def _serve(replica: Replica, transfers: Transfers | None, peers: Peers, link: Link) -> NoReturn:
    fronts, control, readable = Fronts(replica), link.control, set[int]()
    while True:
        was_busy = replica.busy
        if control.fileno() in readable:
            _take_wires(link, transfers, fronts)
        fronts.listen(readable)
        if replica.offload:
            replica.offload.exchange()
        if replica.busy:
            for outputs in replica.step():
                fronts.tell(outputs)
        elif was_busy:
            fronts.tell([])
        else:
            replica.idle()
        if seconds := 0 if peers.has_bids else min(replica.rest, IDLE_TICK_SECONDS):
            link.pulse.enter(Phase.WAITING)
        channels: list[Channel[Any] | socket.socket] = [control, *fronts.channels.values()]
        if transfers and transfers.client:
            channels.append(transfers.client.bell)
        readable = wait_for([*channels, *peers.bidders], seconds)


def _take_wires(link: Link, transfers: Transfers | None, fronts: Fronts | None = None) -> None:
    for wire in link.control.pending():
        if isinstance(wire, Wire) and wire.to == "store" and transfers:
            transfers.connect(socket.socket(fileno=link.control.descriptor()))
        elif isinstance(wire, Wire) and fronts:
            fronts.connect(wire.number, link.control.descriptor())
