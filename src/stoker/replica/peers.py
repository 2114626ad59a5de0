"""A rank's connections to the others. Waits have no deadline: the supervisor ends them."""

from collections import deque

from stoker.channel import Channel, Courier
from stoker.config import Place
from stoker.pulse import IDLE_TICK_SECONDS, Phase, Pulse
from stoker.replica.orders import Bid, Order


class Peers:
    def __init__(self, place: Place, pulse: Pulse, wires: dict[int, Courier[Order]]) -> None:
        self.place, self.pulse, self._wires = place, pulse, wires
        self._inboxes: dict[int, deque[Order]] = {rank: deque() for rank in wires}
        self._team = [] if place.shard else place.team[1:]
        self._leaders = [rank for rank in place.leaders if rank in wires and place.leads]

    @property
    def bidders(self) -> list[Channel[Order]]:
        return [self._wires[rank] for rank in self._leaders]

    @property
    def has_bids(self) -> bool:
        return any(map(self._has_mail, self._leaders))

    def tell(self, rank: int, order: Order) -> None:
        self._wires[rank].post(order)

    def tell_team(self, order: Order) -> None:
        for rank in self._team:
            self._wires[rank].post(order)

    def pass_on(self, order: Order) -> None:
        self._wires[self.place.along(1)].post(order)

    def come_round(self) -> Order:
        """For the leader: the oldest order that it passed on."""
        return self._await(self.place.along(-1))

    def next_order(self) -> Order | None:
        """For a follower, which may be idle for any time. None: nothing came for a while."""
        rank = self.place.team.start if self.place.shard else self.place.along(-1)
        if not self._has_mail(rank):
            self.pulse.enter(Phase.WAITING)
            self._wires[rank].wait(IDLE_TICK_SECONDS)
        return self._inboxes[rank].popleft() if self._has_mail(rank) else None

    def bid(self, own: Bid) -> list[int]:
        """Agree with the other leaders on each replica's rows in the next step."""
        for rank in self._leaders:
            self._wires[rank].post(own)
        bids = []
        for rank in self.place.leaders:
            bid = own if rank == self.place.rank else self._await(rank)
            assert isinstance(bid, Bid), bid
            bids.append(bid)
        suspect = next((i for i, bid in enumerate(bids) if bid.alone), None)
        return [bid.rows if suspect in (None, i) else 0 for i, bid in enumerate(bids)]

    def _has_mail(self, rank: int) -> bool:
        inbox = self._inboxes[rank]
        if not inbox:
            inbox.extend(self._wires[rank].pending())
        return bool(inbox)

    def _await(self, rank: int) -> Order:
        with self.pulse.awaiting(range(rank, rank + 1)):
            while not self._has_mail(rank):
                self.pulse.be_patient()
                self._wires[rank].wait(IDLE_TICK_SECONDS)
        return self._inboxes[rank].popleft()
