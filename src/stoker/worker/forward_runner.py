"""Runs a model's forward pass across a replica's ranks, and captures and replays CUDA graphs.

On a CPU, the counterpart of a CUDA graph is a recorded list of native kernel calls.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate

import torch
from msgspec import structs
from torch import Tensor

from stoker.ipc.heartbeat import Phase
from stoker.ipc.model_info import MemoryPlan
from stoker.models.interfaces import Model
from stoker.ops.interface import LoraRows
from stoker.scheduler.output import NO_SLOT, TokenBatch
from stoker.worker.input_batch import LORA_SLOTS, BatchShape, Columns, InputBatch
from stoker.worker.kv_cache_memory import KVCacheMemory
from stoker.worker.lora_loader import LoraLoader
from stoker.worker.mrope import MRopePositions
from stoker.worker.ranks import (
    ComputeLogits,
    DPSync,
    DummyBatch,
    Embed,
    Forward,
    LoadAdapterPart,
    RankChannels,
    RankCommand,
)

# Batches that are not padded have thousands of shapes, with draft tokens. The oldest graph goes.
MAX_GRAPHS = 256

# Runs of multimodal embeddings, each with the index of the first token that it replaces.
MultiModalEmbeds = Sequence[tuple[int, Tensor]]


class ForwardRunner:
    """Turns a `TokenBatch` into hidden states or logits.

    Every rank has one. The driver rank calls `launch`, which sends commands to the other ranks;
    they pass those to `execute_command`.
    """

    def __init__(
        self,
        model: Model,
        plan: MemoryPlan,
        max_decode_tokens: int,
        enforce_eager: bool,
        channels: RankChannels | None = None,
        kv_memory: KVCacheMemory | None = None,
        lora: LoraLoader | None = None,
    ) -> None:
        parallel = model.parallel_state
        max_decode_tokens = min(max_decode_tokens, plan.max_num_batched_tokens)
        self.model = model
        self.lora = lora
        self.max_batches_in_flight = parallel.rank_info.parallel_config.pipeline_parallel_size
        self._channels = channels
        self._kv_memory = kv_memory
        self._device = model.ops.device
        self.uses_mrope = model.mm_encoder is not None and model.mm_encoder.uses_mrope
        self._input_batch = InputBatch(
            plan, max_decode_tokens, self._device, uses_mrope=self.uses_mrope
        )
        can_capture = not parallel.uses_dp_with_ep and (
            parallel.tp_group is None or parallel.tp_group.capturable
        )
        self._captures = can_capture and not enforce_eager
        # Without these, a decode batch is not padded, and is captured at whatever size it has.
        self._capture_sizes = []
        if self._captures and model.ops.pads_batches:
            self._capture_sizes = cudagraph_capture_sizes(max_decode_tokens)
        self.uncaptured_sizes = list(self._capture_sizes)
        self._graphs: dict[tuple[BatchShape, Hashable], Callable[[], Tensor]] = {}
        # The hidden states from the previous pipeline stage.
        self._stage_input = model.allocate_hidden_states(
            plan.max_num_batched_tokens if self.max_batches_in_flight > 1 else 0
        )
        self._last_hidden = torch.empty(0)  # Of the last Forward command, for ComputeLogits.
        # Of the batch that was last written: each token's LoRA slot, and the slots in use.
        self._token_slots: Sequence[int] = ()
        self._active_slots: list[int] = []

    def launch(
        self,
        batch: TokenBatch,
        mm_embeds: MultiModalEmbeds = (),
        *,
        mrope: Mapping[int, MRopePositions] | None = None,
        is_decode: bool = False,
        is_isolated: bool = False,
        prev_sampled_ids: Tensor | None = None,
        sampled_seqs: list[int] | None = None,
    ) -> Callable[[], Tensor]:
        """Start a forward pass, and return the function that finishes it. Finish them in order.

        That function gives each token's logits if `is_decode`, and otherwise its hidden states.
        `prev_sampled_ids` are the tokens for which the batch's placeholders stand. With
        `sampled_seqs`, only the hidden states of those sequences' last tokens may be used.
        """
        num_tokens = len(batch.token_ids)
        padded_size = self._choose_capture_size(num_tokens) if is_decode else 0
        encoder = self.model.mm_encoder
        columns = self._input_batch.make_columns(
            batch,
            [range(index, index + len(embeds)) for index, embeds in mm_embeds],
            bidirectional_mm=encoder is not None and encoder.bidirectional,
            mrope=mrope,
            padded_size=padded_size,
        )
        command = Forward(columns, is_decode, sampled_seqs=sampled_seqs)
        command.num_touched_blocks = batch.num_touched_blocks
        if prev_sampled_ids is not None:
            command.num_prev_sampled = len(prev_sampled_ids)
        channels = self._channels
        if channels and self.max_batches_in_flight > 1:
            command.hidden = self._to_bytes(self._embed(Embed(columns), mm_embeds))
            if encoder and encoder.num_deepstack_levels:
                command.mm_embeds = [(index, self._to_bytes(each)) for index, each in mm_embeds]
            channels.send_to_next_stage(command)
            return partial(self._finish_pipeline, channels, num_tokens)
        if channels and self.model.parallel_state.uses_dp_with_ep:
            command.num_tokens_across_dp = self._wait_for_dp_turn(channels, num_tokens, is_isolated)
        result = self._forward(command, mm_embeds, prev_sampled_ids)
        return lambda: result[:num_tokens] if padded_size else result

    def capture_next_size(self) -> None:
        """Capture the CUDA graph of the largest size that is left, on a batch of padding alone."""
        self.launch(TokenBatch([], [], array("i"), {}), is_decode=True)()

    def compute_logits(self, hidden: Tensor, indices: list[int]) -> Tensor:
        """The logits of the tokens at these indices of the last forward pass."""
        self._broadcast(ComputeLogits(indices))
        with self._using_adapters(lambda: self._upload([self._token_slots[i] for i in indices])):
            return self.model.compute_logits(self.index_select(hidden, indices))

    def index_select(self, x: Tensor, indices: list[int]) -> Tensor:
        return self.model.ops.index_select(x, self._upload(indices))

    def load_adapter_part(self, command: LoadAdapterPart) -> None:
        """Load a part of an adapter on this rank, and pass it on to those that follow this one."""
        assert self.lora
        self._broadcast(command)
        rank_info = self.model.parallel_state.rank_info
        is_next_the_driver = rank_info.pp_neighbor(1) in rank_info.driver_ranks
        if self._channels and rank_info.tp_rank == 0 and not is_next_the_driver:
            self._channels.send_to_next_stage(command)
        self.lora.load(command.slot, command.part)

    def last_token_logits(self, batch: TokenBatch) -> Tensor:
        """Run a batch, and return the logits of each row's last token."""
        if len(batch.token_ids) == len(batch.starts):
            return self.launch(batch, is_decode=True)()
        lengths = (stop - start for start, stop in zip(batch.starts, batch.stops, strict=True))
        return self.compute_logits(self.launch(batch)(), [end - 1 for end in accumulate(lengths)])

    def join_dp_step(self) -> None:
        """On a driver with no batch, run a dummy one if other replicas wait for its experts."""
        if self._channels and self._channels.has_dp_sync:
            self._channels.heartbeat.set_phase(Phase.DECODE)
            num_tokens_across_dp = self._channels.sync_dp(DPSync(0, is_isolated=False))
            self._run_dummy_batch(DummyBatch(num_tokens_across_dp))

    def execute_command(self, command: RankCommand, channels: RankChannels) -> None:
        """Do a non-driver rank's part of a step."""
        is_decode = isinstance(command, Forward) and command.is_decode
        channels.heartbeat.set_phase(Phase.DECODE if is_decode else Phase.PREFILL)
        if isinstance(command, Forward):
            self._last_hidden = torch.empty(0)  # Frees its buffer for this step.
            self._last_hidden = self._forward(command)
            if channels.rank_info.tp_rank == 0:
                hidden = self._to_bytes(self._last_hidden)
                channels.send_to_next_stage(structs.replace(command, hidden=hidden))
        elif isinstance(command, ComputeLogits):
            self.compute_logits(self._last_hidden, command.indices)
        elif isinstance(command, Embed):
            self._embed(command)
        elif isinstance(command, LoadAdapterPart):
            self.load_adapter_part(command)
        else:
            assert isinstance(command, DummyBatch), command
            self._run_dummy_batch(command)

    def _choose_capture_size(self, num_tokens: int) -> int:
        """The size to pad a decode batch to, or 0. An empty batch gets the largest uncaptured."""
        if not self._capture_sizes:
            return 0
        if num_tokens:
            size = self._capture_sizes[bisect_left(self._capture_sizes, num_tokens)]
        else:
            size = self.uncaptured_sizes[-1]
        if size in self.uncaptured_sizes:
            self.uncaptured_sizes.remove(size)
        return size

    def _wait_for_dp_turn(
        self, channels: RankChannels, num_tokens: int, is_isolated: bool
    ) -> list[int]:
        """Agree on a step with the other replicas, and return how many tokens each has in it.

        While another replica runs a suspected poison request alone, this one runs dummy batches.
        """
        while True:
            num_tokens_across_dp = channels.sync_dp(DPSync(num_tokens, is_isolated))
            if num_tokens_across_dp[channels.rank_info.dp_rank]:
                return num_tokens_across_dp
            with channels.heartbeat.suspend_in_flight():
                self._run_dummy_batch(DummyBatch(num_tokens_across_dp))

    def _finish_pipeline(self, channels: RankChannels, num_tokens: int) -> Tensor:
        """Receive a batch back from the other pipeline stages, and run the driver's own layers."""
        command = channels.receive_from_previous_stage()
        assert isinstance(command, Forward), command
        return self._forward(command)[:num_tokens]

    def _embed(self, command: Embed, mm_embeds: MultiModalEmbeds = ()) -> Tensor:
        self._broadcast(command)
        shape = self._write_inputs(command.columns)
        batch = self._input_batch.forward_batch(shape)
        batch.mm_embeds = mm_embeds
        with self._using_adapters(partial(self._input_batch.lora_slots, shape)):
            return self.model.embed(batch)

    def _write_inputs(self, columns: Columns) -> BatchShape:
        if self.lora:
            self._token_slots = array("i", columns.get(LORA_SLOTS, b""))
            self._active_slots = sorted(set(self._token_slots) - {NO_SLOT})
        return self._input_batch.write(columns)

    def _using_adapters(
        self, get_row_slots: Callable[[], Tensor]
    ) -> AbstractContextManager[LoraRows | None]:
        """Have the layers apply the last batch's adapters, if it has any."""
        if self.lora and self._active_slots:
            return self.lora.slots.using(get_row_slots(), self._active_slots)
        return nullcontext()

    def _run_dummy_batch(self, command: DummyBatch) -> None:
        self._broadcast(command)
        self.model.parallel_state.num_tokens_across_dp = command.num_tokens_across_dp
        self.model.run_dummy_batch()

    def _forward(
        self,
        command: Forward,
        mm_embeds: MultiModalEmbeds = (),
        prev_sampled_ids: Tensor | None = None,
    ) -> Tensor:
        """Run this rank's layers. A decode batch's shape is captured once, and then replayed."""
        if command.mm_embeds:  # Of each stage, only the first rank needs them.
            mm_embeds = [(index, self._load_mm_embeds(each)) for index, each in command.mm_embeds]
            command = structs.replace(command, mm_embeds=[])
        self._broadcast(command)
        if self._kv_memory:
            self._kv_memory.commit(command.num_touched_blocks)
        model = self.model
        shape = self._write_inputs(command.columns)
        model.parallel_state.num_tokens_across_dp = command.num_tokens_across_dp
        if command.num_prev_sampled:
            token_ids = self._broadcast_token_ids(prev_sampled_ids, command.num_prev_sampled)
            self._input_batch.fill_placeholders(shape, token_ids)
        if command.hidden:
            hidden = torch.frombuffer(bytearray(command.hidden), dtype=self._stage_input.dtype)
            self._device.upload(hidden, self._stage_input.view(-1)[: len(hidden)])
        # A batch without adapters has graphs of its own, with no LoRA operation.
        graph_key = shape, self.lora.graph_key(self._active_slots) if self.lora else None
        if command.is_decode and (replay := self._graphs.get(graph_key)):
            return replay()
        captures = command.is_decode and self._captures

        def run_model() -> Tensor:
            with self._using_adapters(partial(self._input_batch.lora_slots, shape)) as lora_rows:
                return run_layers(lora_rows)

        def run_layers(lora_rows: LoraRows | None) -> Tensor:
            batch = self._input_batch.forward_batch(shape, for_capture=captures)
            batch.mm_embeds = mm_embeds
            batch.lora_rows = lora_rows
            batch.sampled_seqs = command.sampled_seqs
            x = self._stage_input[: shape.num_tokens] if command.hidden else model.embed(batch)
            x = model(x, batch)
            if command.sampled_seqs == [] and (tp_group := model.parallel_state.tp_group):
                # The last layer may have skipped its collectives. This one shows the driver that
                # every rank has written its KV cache.
                tp_group.all_reduce(x.new_zeros(1, 1), self._input_batch)
            return (
                model.compute_logits(x)
                if command.is_decode and model.parallel_state.rank_info.pp_rank == 0
                else x
            )

        if not captures:
            return run_model()
        if len(self._graphs) == MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        result, self._graphs[graph_key] = model.ops.capture(run_model)
        return result

    def _load_mm_embeds(self, data: bytes) -> Tensor:
        assert self.model.mm_encoder
        width = (1 + self.model.mm_encoder.num_deepstack_levels) * self.model.hidden_size
        embeds = torch.frombuffer(bytearray(data), dtype=self._stage_input.dtype)
        return self._device.upload(embeds.view(-1, width))

    def _broadcast_token_ids(self, token_ids: Tensor | None, count: int) -> Tensor:
        """Give the whole tensor-parallel group the sampled tokens, which only the driver has."""
        if token_ids is None:
            token_ids = torch.zeros(count, dtype=torch.int32, device=self._device.torch_device)
        tp_group = self.model.parallel_state.tp_group
        if tp_group is None:
            return token_ids
        # Collectives move floats, which hold any token id exactly.
        gathered = tp_group.all_gather(token_ids.float()[None], count * len(tp_group.ranks), self)
        return gathered[0, :count].int()

    def _upload(self, values: list[int]) -> Tensor:
        return self._device.upload(torch.tensor(values, dtype=torch.int32))

    def _broadcast(self, command: RankCommand) -> None:
        if self._channels:
            self._channels.send_to_tp_group(command)

    def _to_bytes(self, x: Tensor) -> bytes:
        return self._device.download(x).wait().view(torch.uint8).numpy().tobytes()


def cudagraph_capture_sizes(max_size: int) -> list[int]:
    """The sizes to which decode batches are padded.

    A little padding is cheap, since the weights are read once for the whole batch.
    """
    sizes = [1, 2, 4, 8, *range(16, 128, 16), *range(128, 512, 64), *range(512, max_size, 256)]
    return [size for size in sizes if size < max_size] + [max_size]
