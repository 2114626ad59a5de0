"""Starting and joining ranks through their agents."""

import itertools
import secrets
from collections.abc import Sequence

from stoker.config import Config
from stoker.control import Attach, Failure, Fork, Post, Wire
from stoker.supervisor.cluster.actors import Actors
from stoker.supervisor.cluster.handshake import dial
from stoker.supervisor.cluster.orders import HOLDER_TICKET, Hand
from stoker.supervisor.cluster.remote import Remote
from stoker.supervisor.processes import Watched


class Cluster:
    def __init__(self, config: Config) -> None:
        self._key = secrets.token_bytes(32)
        self._tickets = itertools.count(HOLDER_TICKET + 1)
        self._actors = Actors(config, self._key)

    def holder(self, rank: int) -> tuple[Watched, Post] | None:
        if placed := self._actors.place(rank):
            address, post = placed
            connection = dial(address, self._key, HOLDER_TICKET)
            return Remote("weight holder", rank, address, connection), post
        return None

    def worker(self, holder: Watched, serial: int) -> Watched:
        assert isinstance(holder, Remote)
        assert holder.rank is not None
        address, ticket = holder.address, next(self._tickets)
        worker = Remote("worker", holder.rank, address, dial(address, self._key, ticket))
        holder.order(Hand(Fork(serial), ticket))
        return worker

    def join(self, one: Watched, told: Wire, other: Watched, other_told: Wire | Attach) -> None:
        assert isinstance(one, Remote)
        ticket = next(self._tickets)
        if isinstance(other, Remote) and isinstance(other_told, Wire):
            other.order(Hand(other_told, ticket, one.address))
        else:
            with dial(one.address, self._key, ticket) as connection:
                other.send(other_told, [connection.fileno()])
        one.order(Hand(told, ticket))

    def group(self, workers: Sequence[Watched], told: Wire) -> None:
        """With no memory to share, they use torch.distributed."""

    def examine(self, process: Watched, hung: bool, holder: Watched | None) -> Failure:
        assert isinstance(process, Remote)
        return process.examine(hung)

    def close(self) -> None:
        self._actors.close()
