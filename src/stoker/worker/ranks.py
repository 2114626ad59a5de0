"""The commands that ranks send each other, and the channels that carry them."""

from collections import deque

from msgspec import Struct

from stoker.config import RankInfo
from stoker.ipc.channel import BufferedChannel, Channel
from stoker.ipc.heartbeat import IDLE_TICK_SECONDS, Heartbeat, Phase
from stoker.ipc.lora_messages import AdapterPart


class Forward(Struct, tag=True):
    """Run this pipeline stage's layers.

    It passes from stage to stage and back to the driver, and from each stage's first rank to the
    rest of its tensor-parallel group.
    """

    columns: dict[str, bytes]
    is_decode: bool  # If so, the logits of every token are wanted.
    hidden: bytes | None = None  # From the previous stage. If None, the input ids are embedded.
    num_tokens_across_dp: list[int] = []  # With DP and EP, each replica's tokens in this step.
    # How many tokens the previous step left on the driver's device, for the placeholders.
    num_prev_sampled: int = 0
    sampled_seqs: list[int] | None = None  # As in `ForwardBatch`.
    # In a pipeline, the batch's `mm_embeds`, if layers read them too, as with DeepStack.
    mm_embeds: list[tuple[int, bytes]] = []
    num_touched_blocks: list[int] = []  # As in `TokenBatch`.


class Embed(Struct, tag=True):
    """Only embed the input ids, for a batch that then passes through the pipeline."""

    columns: dict[str, bytes]


class ComputeLogits(Struct, tag=True):
    """Compute the logits of some tokens of the last Forward."""

    indices: list[int]


class DummyBatch(Struct, tag=True):
    """Run this rank's experts for a step in which its own replica has no tokens."""

    num_tokens_across_dp: list[int]


class DPSync(Struct, tag=True):
    """What a driver wants to run next. With DP and EP, drivers exchange one before each step."""

    num_tokens: int
    is_isolated: bool  # A suspected poison request: no other replica may have tokens in its step.


class SaveBlocks(Struct, tag=True):
    """Send this rank's shard of these blocks to the KV store."""

    group_id: int
    block_hashes: list[bytes]
    block_ids: list[int]


class LoadBlocks(Struct, tag=True):
    """Copy blocks that the KV store sent into the KV cache."""

    group_id: int
    indices: list[int]  # Which of the blocks in each shard's data to copy.
    block_ids: list[int]  # Where to.
    shards: dict[int, bytearray]  # The data, by the shard's index in the store layout.


class LoadAdapterPart(Struct, tag=True):
    """Write this rank's shard of a part of an adapter to a slot. It passes through all stages."""

    slot: int
    part: AdapterPart


RankCommand = (
    Forward
    | Embed
    | ComputeLogits
    | DummyBatch
    | DPSync
    | SaveBlocks
    | LoadBlocks
    | LoadAdapterPart
)


class RankChannels:
    """One rank's channels to the others. No wait has a deadline: the supervisor detects hangs."""

    def __init__(
        self,
        rank_info: RankInfo,
        heartbeat: Heartbeat,
        channels: dict[int, BufferedChannel[RankCommand]],
    ) -> None:
        self.rank_info = rank_info
        self.heartbeat = heartbeat
        self._channels = channels
        self._inboxes: dict[int, deque[RankCommand]] = {rank: deque() for rank in channels}
        self._tp_followers = list(rank_info.tp_group[1:]) if rank_info.tp_rank == 0 else []
        self._other_drivers = []
        if rank_info.is_driver:
            self._other_drivers = [rank for rank in rank_info.driver_ranks if rank in channels]

    @property
    def dp_channels(self) -> list[Channel[RankCommand]]:
        """The channels on which a DPSync may arrive."""
        return [self._channels[rank] for rank in self._other_drivers]

    @property
    def has_dp_sync(self) -> bool:
        """Whether another replica's driver is waiting to agree on a step."""
        return any(map(self._has_message, self._other_drivers))

    def send(self, rank: int, command: RankCommand) -> None:
        self._channels[rank].send_nowait(command)

    def send_to_tp_group(self, command: RankCommand) -> None:
        """From a stage's first rank, send to the stage's other ranks. Elsewhere, do nothing."""
        for rank in self._tp_followers:
            self._channels[rank].send_nowait(command)

    def send_to_next_stage(self, command: RankCommand) -> None:
        self._channels[self.rank_info.pp_neighbor(1)].send_nowait(command)

    def receive_from_previous_stage(self) -> RankCommand:
        """On the driver, wait for its oldest batch to come back through the pipeline."""
        return self._receive(self.rank_info.pp_neighbor(-1))

    def next_command(self) -> RankCommand | None:
        """On a non-driver rank, wait a short while for a command. It may be idle for any time."""
        info = self.rank_info
        source = info.pp_neighbor(-1) if info.tp_rank == 0 else info.tp_group.start
        if not self._has_message(source):
            self.heartbeat.set_phase(Phase.WAITING)
            self._channels[source].wait(IDLE_TICK_SECONDS)
        return self._inboxes[source].popleft() if self._has_message(source) else None

    def sync_dp(self, own: DPSync) -> list[int]:
        """Agree with the other drivers on how many tokens each replica has in the next step."""
        for rank in self._other_drivers:
            self._channels[rank].send_nowait(own)
        wanted = []
        for rank in self.rank_info.driver_ranks:
            sync = own if rank == self.rank_info.rank else self._receive(rank)
            assert isinstance(sync, DPSync), sync
            wanted.append(sync)
        isolated = next((i for i, sync in enumerate(wanted) if sync.is_isolated), None)
        return [sync.num_tokens if isolated in (None, i) else 0 for i, sync in enumerate(wanted)]

    def _has_message(self, rank: int) -> bool:
        inbox = self._inboxes[rank]
        if not inbox:
            inbox.extend(self._channels[rank].receive_pending())
        return bool(inbox)

    def _receive(self, rank: int) -> RankCommand:
        with self.heartbeat.waiting_for(range(rank, rank + 1)):
            while not self._has_message(rank):
                self.heartbeat.tick_waiting()
                self._channels[rank].wait(IDLE_TICK_SECONDS)
        return self._inboxes[rank].popleft()
