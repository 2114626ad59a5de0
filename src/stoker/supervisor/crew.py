"""Ranks that start together and fail together: a replica, or all of them if they share experts."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from blake3 import blake3
from msgspec import structs

from stoker.checkpoint import checksums
from stoker.config import ParallelConfig, Place
from stoker.control import (
    Announce,
    Failure,
    Forked,
    Load,
    Loaded,
    Meet,
    Planned,
    Post,
    Ready,
    ShardChecksums,
    Start,
    Wire,
)
from stoker.pulse import Phase
from stoker.supervisor.processes import Watched
from stoker.supervisor.sites import Sites
from stoker.supervisor.watch import Died


@dataclass
class Rank:
    place: Place
    holder: Watched | None = None
    post: Post | None = None  # Until the holder has been told it.
    planned: Planned | None = None
    loading: bool = False  # Or done with that.
    loaded: bool = False
    digest: bytes = b""
    fingerprint: bytes = b""
    model_digest: bytes = b""
    worker: Watched | None = None
    ready: bool = False


class Crew:
    """Nothing here waits, so that one crew's recovery holds up no other."""

    def __init__(
        self, layout: ParallelConfig, ranks: range, sites: Sites, shards: dict[int, ShardChecksums]
    ) -> None:
        """`shards` has what was first loaded at each position in a crew. All crews share it."""
        self.ranks = [Rank(Place(layout, number)) for number in ranks]
        self.planned: Planned | None = None
        self.serial = 0  # Of its present workers.
        self._layout, self._sites, self._shards = layout, sites, shards
        self._waiters: object = None
        self._stuck_seconds = 0.0
        self._shortages = 0

    @classmethod
    def all(cls, layout: ParallelConfig, sites: Sites) -> list["Crew"]:
        size = layout.ranks if layout.lockstep else layout.replica_ranks
        shards: dict[int, ShardChecksums] = {}
        firsts = range(0, layout.ranks, size)
        return [cls(layout, range(at, at + size), sites, shards) for at in firsts]

    @property
    def fingerprint(self) -> str:
        return blake3(b"".join(rank.fingerprint for rank in self.ranks)).hexdigest()

    @property
    def model_digest(self) -> str:
        return blake3(b"".join(rank.model_digest for rank in self.ranks)).hexdigest()

    @property
    def up(self) -> bool:
        return all(rank.ready and rank.worker and rank.worker.pid for rank in self.ranks)

    @property
    def workers(self) -> list[Watched]:
        return [rank.worker for rank in self.ranks if rank.worker]

    @property
    def processes(self) -> list[Watched]:
        return [rank.holder for rank in self.ranks if rank.holder] + self.workers

    @property
    def leaders(self) -> dict[int, Watched]:
        """By replica."""
        return {r.place.replica: r.worker for r in self.ranks if r.place.leads and r.worker}

    @property
    def replicas(self) -> tuple[int, ...]:
        return tuple(rank.place.replica for rank in self.ranks if rank.place.leads)

    @property
    def working(self) -> Iterator[Watched]:
        """Those that must show progress."""
        for rank in self.ranks:
            if rank.worker and rank.worker.pid:
                yield rank.worker
            elif rank.holder and (rank.worker or not rank.planned or rank.loading > rank.loaded):
                yield rank.holder

    def pids(self, replica: int) -> list[int]:
        ranks = [rank for rank in self.ranks if rank.place.replica == replica]
        return [rank.worker.pid for rank in ranks if rank.worker and rank.worker.pid]

    def spawn(self) -> None:
        """Apart from `advance`, so that imports can overlap the search for the model's files."""
        for rank in self.ranks:
            if rank.holder is None and (placed := self._sites.holder(rank.place.rank)):
                rank.holder, rank.post = placed

    def advance(self, start: Start, *, may_load: bool) -> None:
        """Start whatever is missing: at first everything, and later what a failure took."""
        self.spawn()
        for rank in self.ranks:
            if rank.holder and rank.post:
                again, shards = self.serial > 0, self._shards.get(self._position(rank))
                rank.holder.send(structs.replace(start, post=rank.post, again=again, shards=shards))
                rank.post = None
            self._hear(rank)
        self.planned = self.planned or self.ranks[0].planned
        for rank in self.ranks:
            if may_load and self.planned and rank.holder and rank.planned and not rank.loading:
                rank.holder.send(Load(start.folders, plan=self.planned.plan))
                rank.loading = True
        if not self.workers and all(rank.loaded for rank in self.ranks):
            self._fork()

    def check_stuck(self, passed: float, limit: float) -> None:
        """A rank that skips a collective looks idle and well, and so do those that wait for it."""
        vitals = {worker: worker.vitals for worker in self.workers}
        waiters = {worker: each.count for worker, each in vitals.items() if range(*each.awaited)}
        idle = [w for w, each in vitals.items() if each.phase == Phase.WAITING and w not in waiters]
        stuck = waiters and waiters == self._waiters and len(waiters) + len(idle) == len(vitals)
        self._waiters, self._stuck_seconds = waiters, self._stuck_seconds + passed if stuck else 0
        if self._stuck_seconds >= limit:
            awaited = {rank for worker in waiters for rank in range(*vitals[worker].awaited)}
            culprit = max(vitals, key=lambda worker: (worker.rank in awaited, worker in idle))
            culprit.silence, self._stuck_seconds = self._stuck_seconds, 0
            raise Died(culprit, hung=True)

    def examine(self, died: Died) -> Failure:
        """Only leaders know the requests, so what was in flight is read from them."""
        process = died.process
        holder = next(rank.holder for rank in self.ranks if rank.place.rank == process.rank)
        in_flight = [span for leader in self.leaders.values() for span in leader.in_flight]
        waiting = [
            worker.rank
            for worker in self.workers
            if worker is not process and worker.rank is not None and range(*worker.vitals.awaited)
        ]
        failure = self._sites.examine(process, died.hung, holder)
        if process not in self.leaders.values() or len(self.leaders) > 1:
            failure.in_flight = in_flight if process.role == "worker" else []
        failure.waiting = waiting
        return failure

    def disband(self, failure: Failure) -> list[Watched]:
        """Let go of all workers, and of a holder that failed. They are the caller's to end."""
        gone = self.workers
        self._shortages += (failure.role, failure.kind) == ("worker", "out of memory")
        for index, rank in enumerate(self.ranks):
            rank.worker, rank.ready = None, False
            if rank.holder and (failure.role, failure.rank) == ("weight holder", rank.place.rank):
                gone.append(rank.holder)
                self.ranks[index] = Rank(rank.place)
        if not any(rank.loading for rank in self.ranks):
            self.planned = None
        return gone

    def _position(self, rank: Rank) -> int:
        return rank.place.rank % len(self.ranks)

    def _hear(self, rank: Rank) -> None:
        for process in filter(None, (rank.holder, rank.worker)):
            while process.inbox:
                match process.inbox.popleft():
                    case Planned() as planned:
                        rank.planned = planned
                    case Loaded(digest, fingerprint, shards, model_digest):
                        # Replicas load side by side at first, so only we can compare them.
                        first = self._shards.setdefault(self._position(rank), shards)
                        checksums.compare(first.tensors, shards.tensors)
                        rank.loaded, rank.digest, rank.fingerprint = True, digest, fingerprint
                        rank.model_digest = model_digest
                    case Forked(serial, pid) if rank.worker and serial == self.serial:
                        rank.worker.began(pid)
                    case Ready():
                        rank.ready = True
                    case Announce() as news:
                        for worker in self.workers:
                            worker.send(news)

    def _fork(self) -> None:
        self.serial += 1
        workers: dict[int, Watched] = {}
        for rank in self.ranks:
            assert rank.holder
            rank.worker = workers[rank.place.rank] = self._sites.worker(rank.holder, self.serial)
        pairs: set[tuple[int, int]] = set()
        for place in (rank.place for rank in self.ranks):
            other = place.team.start if place.shard else place.along(1)
            if other != place.rank:
                pairs.add((min(place.rank, other), max(place.rank, other)))
            if place.shard == 1:
                self._sites.group([workers[number] for number in place.team], Wire("team"))
        if self._layout.lockstep:
            pairs.update(itertools.combinations(self.ranks[0].place.leaders, 2))
            self._sites.group(self.workers, Wire("everyone"))
        for low, high in sorted(pairs):
            self._sites.join(workers[low], Wire("rank", high), workers[high], Wire("rank", low))
        for worker in self.workers:
            worker.send(Meet([rank.digest for rank in self.ranks], self._shortages))
