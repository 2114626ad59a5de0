"""Sets a rank up, from a checkpoint's directory to an engine core. Cheap checks come first."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from stoker import models, system
from stoker.checkpoint.hf_config import read_hf_config
from stoker.checkpoint.pooling import read_pooling_spec
from stoker.config import Config, DeviceConfig, RankInfo
from stoker.errors import CheckpointError, UsageError, WillNotFit
from stoker.ipc.control_messages import Checksums, RankPlacement
from stoker.ipc.heartbeat import Heartbeat
from stoker.ipc.model_info import MemoryPlan, ModelInfo
from stoker.logs import format_bytes
from stoker.models.interfaces import Model
from stoker.models.pooling.encoder import Encoder
from stoker.models.pooling.interfaces import Pooler
from stoker.ops import open_device
from stoker.ops.devices.accelerator import MEMORY_RELEASE_SECONDS, Accelerator
from stoker.scheduler.block_record import BlockRecord
from stoker.scheduler.budget import MAX_DRAFT_TOKENS, PoolingTimeModel, StepTimeModel
from stoker.scheduler.text_scheduler import TextScheduler
from stoker.weights import loader
from stoker.weights.digest import json_digest
from stoker.weights.dtype import choose_dtype
from stoker.weights.headers import read_headers
from stoker.weights.lora import LoraSlots
from stoker.weights.sharding import ParallelState
from stoker.weights.sources import CheckpointSource, DummySource, WeightSource
from stoker.weights.spec import ModelSpec
from stoker.worker.core_interface import Core
from stoker.worker.declared_model import DeclaredModel, declare_model
from stoker.worker.encoder_plan import plan_encoder_memory
from stoker.worker.engine_core import EngineCore
from stoker.worker.forward_runner import ForwardRunner
from stoker.worker.identity import Identity, compute_identity
from stoker.worker.kv_cache_memory import KVCacheMemory
from stoker.worker.kv_connector.layout import StoreLayout
from stoker.worker.kv_connector.worker import KVConnectorWorker
from stoker.worker.lora_loader import LoraLoader, describe_lora_support
from stoker.worker.memory_plan import plan_memory
from stoker.worker.pooling.text_core import TextEncoderCore
from stoker.worker.pooling.text_runner import TextRunner
from stoker.worker.pooling_config import adapt_to_pooling, with_default_length
from stoker.worker.ranks import RankChannels
from stoker.worker.spec_decode import DraftModelProposer, NgramProposer, Proposer

log = logging.getLogger(__name__)

FREE_MEMORY_POLL_SECONDS = 0.5
TRANSFORMERS_BYTES = 300 << 20  # Its imports and the trace, which a worker shares with its holder.
IMAGE_HELPER_BYTES = 400 << 20


@dataclass
class WorkerSetup:
    """One rank's declared models and memory plan, and the steps that load them.

    Making it needs only config.json, so mistakes show before any weight is downloaded.
    """

    config: Config
    declared_models: list[DeclaredModel]  # The served model, and then any draft model.
    plan: MemoryPlan
    placement: RankPlacement
    shares_cores: bool  # With other ranks on this machine.
    _kv_memory: KVCacheMemory | None = None  # Set by `initialize_cache`.

    @property
    def model(self) -> Model | Encoder:
        return self.declared_models[0].model

    @property
    def text_encoder(self) -> Encoder | None:
        return self.model if isinstance(self.model, Encoder) else None

    @property
    def pooler(self) -> Pooler | None:
        return self.declared_models[0].pooler

    @property
    def model_info(self) -> ModelInfo:
        served = self.declared_models[0]
        vocab_size = served.model.vocab_size
        invariance = "batch invariant" if self.model.ops.batch_invariant else "not batch invariant"
        return ModelInfo(
            self.plan.max_model_len,
            vocab_size,
            vocab_size,
            served.images,
            served.text_only_reason,
            implementation=f"{self.model.implementation.description}, {invariance}",
            pooling=self.pooler.info if self.pooler else None,
            lora=describe_lora_support(served.spec),
            dtype=self.plan.dtype,
            quantization=self.plan.quantization,
        )

    @property
    def local_models(self) -> list[DeclaredModel]:
        """The models that this rank loads. A draft model is small, and runs whole on the driver."""
        return (
            self.declared_models
            if self.model.parallel_state.rank_info.is_driver
            else self.declared_models[:1]
        )

    def with_plan(self, plan: MemoryPlan) -> "WorkerSetup":
        """Adopt the driver's memory plan, which was made for the driver's machine."""
        if plan.used_bytes > self.plan.memory_bytes:
            raise WillNotFit(
                f"Rank {self.placement.rank} may use {format_bytes(self.plan.memory_bytes)}, "
                f"and its driver rank has planned for {format_bytes(plan.used_bytes)}.",
                "Lower --kv-cache-memory-bytes, or use machines of one size.",
            )
        return replace(self, plan=plan)

    def open_weights(self, directories: Sequence[str | Path]) -> list[WeightSource]:
        """Open each model's checkpoint, and check its headers against the model."""
        if self.config.model.dummy_weights:
            return [DummySource(declared.spec) for declared in self.declared_models]
        spec = self.declared_models[0].spec if self.declared_models else None
        tied_head = spec.tied_head if spec and spec.lora else None
        sources: list[WeightSource] = [
            declared.checkpoint
            or CheckpointSource(read_headers(Path(directory)), declared.spec, declared.quant_config)
            for directory, declared in zip(directories, self.declared_models, strict=True)
        ]
        if spec and tied_head and not spec.tied_head:  # Adapters are read by what was planned.
            raise CheckpointError(
                "config.json ties the LM head to the embeddings, and the weights have a head of "
                "their own, which changes what an adapter does.",
                "Start again: now that they are downloaded, that will be known from the start.",
            )
        self.check_weights_fit()
        return sources

    def check_weights_fit(self) -> None:
        """Raise if the stored tensors' formats take more memory than the plan has left."""
        plan = self.plan
        weights = sum(declared.spec.weight_bytes for declared in self.declared_models)
        if weights - plan.weight_bytes > plan.memory_bytes - plan.used_bytes:
            raise WillNotFit(
                f"The weights take {format_bytes(weights)}, and config.json implied "
                f"{format_bytes(plan.weight_bytes)}.",
                "Start again: now that they are downloaded, the plan will count them exactly.",
            )

    def load_weights(self, sources: list[WeightSource], tick: Callable[[], None]) -> bytes:
        """Load all weights, and return the identity of this rank's blocks in the KV store."""
        self.read_tensors(sources, tick)
        return self.load_matrices(sources, tick).store

    def read_tensors(self, sources: list[WeightSource], tick: Callable[[], None]) -> None:
        """Read the small weights, which need no device."""
        for declared, source in zip(self.local_models, sources, strict=False):
            loader.read_tensors(declared.spec, source, tick)

    def load_matrices(self, sources: list[WeightSource], tick: Callable[[], None]) -> Identity:
        """Load the large weights onto the device. Call `read_tensors` first."""
        for declared, source in zip(self.local_models, sources, strict=False):
            loader.load_matrices(declared.spec, source, tick)
        self.model.ops.finalize_weights()
        return self._compute_identity()

    def digest_matrices(self, sources: list[WeightSource], tick: Callable[[], None]) -> Identity:
        """Return what `load_matrices` would, by hashing the weights without loading them."""
        for declared, source in zip(self.local_models, sources, strict=False):
            loader.digest_matrices(declared.spec, source, tick)
        return self._compute_identity()

    def unload_weights(self) -> None:
        """Free all weights, so that others can be loaded."""
        for declared in self.declared_models:
            loader.unload(declared.spec)
        self.model.ops.release_weights()

    def tensor_checksums(self, sources: list[WeightSource]) -> Checksums:
        """For each checkpoint file, a checksum of what this process has read from it."""
        digests = defaultdict(list)
        for declared, source in zip(self.local_models, sources, strict=False):
            if isinstance(source, CheckpointSource):
                for (name, _), digest in declared.spec.stored_digests.items():
                    files = " or ".join(sorted(map(str, source.files_of(name))))
                    digests[files].append(digest.hex())
        return {files: json_digest(sorted(each)) for files, each in digests.items()}

    def allocate_kv_memory(self) -> KVCacheMemory:
        pp_rank = self.model.parallel_state.rank_info.pp_rank
        layers = [layer for declared in self.local_models for layer in declared.spec.caches]
        local_layers = [layer for layer in layers if layer.pp_rank == pp_rank]
        return KVCacheMemory(self.model.ops, local_layers, self.plan)

    def initialize_cache(
        self, heartbeat: Heartbeat, kv_memory: KVCacheMemory | None = None
    ) -> None:
        """Start the kernels' threads, and give the layers a KV cache: by default, a new one."""
        self.model.ops.start(heartbeat)
        for declared in self.local_models:
            loader.upload_tensors(declared.spec)
        self._kv_memory = kv_memory or self.allocate_kv_memory()
        self._kv_memory.bind_layers()

    def make_forward_runner(self, channels: RankChannels | None = None) -> ForwardRunner:
        max_decode_tokens = self.config.scheduler.max_num_seqs
        if self.config.speculative:
            max_decode_tokens += MAX_DRAFT_TOKENS
        enforce_eager = self.config.device.enforce_eager
        served = self.declared_models[0]
        lora = LoraLoader(served.spec, served.spec.lora) if served.spec.lora else None
        return ForwardRunner(
            served.decoder,
            self.plan,
            max_decode_tokens,
            enforce_eager,
            channels,
            self._kv_memory,
            lora,
        )

    def make_kv_worker(
        self, identities: list[bytes], channels: RankChannels | None = None
    ) -> KVConnectorWorker | None:
        """This rank's half of the KV connector, or None if there is no KV store."""
        if self.config.kv_store is None:
            return None
        specs = [declared.spec for declared in self.declared_models]
        layout = StoreLayout(specs, self.plan, self.model.parallel_state.rank_info, identities)
        return KVConnectorWorker(layout, channels)

    def make_engine_core(
        self,
        heartbeat: Heartbeat,
        channels: RankChannels | None = None,
        kv_worker: KVConnectorWorker | None = None,
        record: BlockRecord | None = None,
    ) -> Core:
        """Make the engine core, which only a replica's driver rank has."""
        if encoder := self.text_encoder:
            scheduler = TextScheduler(
                self.config.scheduler, self.plan.max_num_batched_tokens, self._make_time_model()
            )
            runner = TextRunner(encoder, encoder.ops.device, self.plan.max_model_len)
            return TextEncoderCore(scheduler, runner, heartbeat)
        return EngineCore(
            self.config,
            self.plan,
            self.make_forward_runner(channels),
            time_model=self._make_time_model(),
            heartbeat=heartbeat,
            proposer=self._make_proposer(),
            kv_worker=kv_worker,
            pooler=self.pooler,
            record=record,
        )

    def _compute_identity(self) -> Identity:
        loaded = [(each.hf_config, each.spec, each.model) for each in self.local_models]
        pooling = self.declared_models[0].pooling
        return compute_identity(loaded, self.plan, self.config.parallel, pooling)

    def _make_time_model(self) -> StepTimeModel:
        # A token takes a multiply-add for each active parameter, and these for each earlier token.
        per_context_token = sum(
            2 * layer.query_width for layer in self.declared_models[0].spec.caches
        )
        break_even_context = self.model.active_parameters / max(per_context_token, 1)
        if not self.pooler:
            return StepTimeModel(break_even_context)
        ops = self.model.ops
        return PoolingTimeModel(break_even_context, ops.num_threads if ops.device.is_host else None)

    def _make_proposer(self) -> Proposer | None:
        config = self.config
        if len(self.declared_models) == 1:
            return NgramProposer(config.speculative) if config.speculative else None
        draft = self.declared_models[1].decoder
        forward = ForwardRunner(
            draft, self.plan, config.scheduler.max_num_seqs, config.device.enforce_eager
        )
        cost = draft.active_parameters / self.model.active_parameters
        return DraftModelProposer(forward, self.plan.max_num_batched_tokens, cost)


def set_up_worker(
    config: Config,
    directories: Sequence[str | Path],
    placement: RankPlacement | None = None,
    *,
    wait_for_memory: bool = False,
) -> WorkerSetup:
    """Declare a rank's models and plan its memory.

    If `wait_for_memory`, wait a while for the device's memory to become free, as after a restart.
    """
    deadline = time.monotonic() + (MEMORY_RELEASE_SECONDS if wait_for_memory else 0)
    while True:
        setup = _declare_and_plan(config, directories, placement or RankPlacement())
        device = setup.model.ops.device
        if not isinstance(device, Accelerator):
            return setup
        if setup.plan.used_bytes <= device.info.free_bytes + device.context_bytes:
            return setup
        if time.monotonic() > deadline:
            raise device.not_enough_memory(device.info.free_bytes, setup.plan.used_bytes)
        time.sleep(FREE_MEMORY_POLL_SECONDS)


def _declare_and_plan(
    config: Config, directories: Sequence[str | Path], placement: RankPlacement
) -> WorkerSetup:
    if pooling := read_pooling_spec(Path(directories[0]), config.model):
        config = adapt_to_pooling(config, pooling)
    device_config, shares_cores = _assign_cores(config.device, placement)
    # A cluster shows each rank only its own device.
    num_devices = 1 if placement.num_threads else placement.local_world_size
    ops = open_device(device_config, placement.local_rank or 0, num_devices)
    # `stoker check --device-memory` plans for an accelerator that need not be here.
    is_hypothetical = config.device.memory_bytes is not None and config.device.device_type != "cpu"
    is_accelerator = is_hypothetical or not ops.device.is_host
    # On an accelerator, async scheduling gains more than n-grams, and the two exclude each other.
    # Without batch invariance, draft tokens would change the output.
    suits_speculation = ops.batch_invariant and not (
        is_accelerator or config.scheduler.async_scheduling
    )
    if config.speculative and config.speculative.is_default and not suits_speculation:
        config = structs.replace(config, speculative=None)
    declared: list[DeclaredModel] = []
    for model_config, directory in zip(config.models, map(Path, directories), strict=True):
        is_draft = bool(declared)
        hf_config = read_hf_config(directory, model_config)
        sees_images = config.multimodal.is_enabled and not is_draft
        if not sees_images and models.is_native(hf_config, model_config.model_impl):
            hf_config.pop("vision_config", None)
        parallel_state = (
            ParallelState()
            if is_draft
            else ParallelState(RankInfo(config.parallel, placement.rank))
        )
        dtype, notice = choose_dtype(hf_config, model_config, directory, accelerator=is_accelerator)
        if notice and placement.rank == 0:
            log.log(logging.WARNING if model_config.dtype else logging.INFO, "%s", notice)
        spec = ModelSpec(ops, dtype, parallel_state)
        if config.lora and not is_draft:
            spec.lora = LoraSlots(config.lora, ops, dtype)
        mm_kwargs = config.multimodal.mm_processor_kwargs if sees_images else None
        declared.append(declare_model(hf_config, model_config, directory, spec, mm_kwargs, pooling))
    model = declared[0].model
    draft = declared[-1].model
    if config.parallel.uses_dp_with_ep and not model.parallel_state.uses_dp_with_ep:
        raise UsageError(
            f"{config.model.name} has no experts to share among replicas.",
            "Leave out --enable-expert-parallel.",
        )
    if draft.vocab_size != model.vocab_size:
        raise CheckpointError(
            f"The draft model has {draft.vocab_size:,} tokens, and the model {model.vocab_size:,}.",
            "Choose a draft model with the same vocabulary, or the method ngram.",
        )
    if isinstance(ops.device, Accelerator):
        memory = ops.device.info.total_bytes
    else:
        memory = config.device.memory_bytes or system.memory_limit() // placement.local_world_size
    specs = [each.spec for each in declared]
    if pooling:
        config = with_default_length(config, pooling, model.max_model_len)
    if isinstance(model, Encoder):
        plan = plan_encoder_memory(config, model, specs[0], memory)
    else:
        plan = plan_memory(config, model, specs, memory, _transformers_bytes(config, declared))
    if placement.rank == 0 and plan.max_num_batched_tokens < (
        config.scheduler.max_num_batched_tokens or 0
    ):
        log.info(
            "A step takes at most %s tokens: more would not fit.",
            f"{plan.max_num_batched_tokens:,}",
        )
    if placement.rank == 0 and declared[0].text_only_reason:
        log.warning("The model takes no images. %s", declared[0].text_only_reason)
    if placement.rank == 0 and not isinstance(model, Encoder):
        _log_context(model, plan.max_model_len)
    return WorkerSetup(config, declared, plan, placement, shares_cores)


def _log_context(model: Model, length: int) -> None:
    """Say what the model does, or would do, past a certain number of tokens."""
    limit, threshold = model.context_limit, model.long_sequence_threshold
    if limit and length == limit.num_tokens:
        log.info("The context ends at %s tokens: %s past that.", f"{length:,}", limit.reason)
    elif threshold and length > threshold:
        log.info(
            "A request that grows past %s tokens is computed again, with the long RoPE factors.",
            f"{threshold:,}",
        )
    elif length == threshold and length < model.max_model_len:
        log.info(
            "The context ends at %s tokens. With --max-model-len and enough memory, it can be up "
            "to %s.",
            f"{length:,}",
            f"{model.max_model_len:,}",
        )


def _transformers_bytes(config: Config, declared: list[DeclaredModel]) -> int:
    """The host memory that the Transformers backend adds: its imports, and any image helpers."""
    pairs = zip(declared, config.models, strict=True)
    if not any(each.uses_transformers(model) for each, model in pairs):
        return 0
    num_helpers = config.parallel.api_server_count if declared[0].images else 0
    return TRANSFORMERS_BYTES + num_helpers * IMAGE_HELPER_BYTES


def _assign_cores(device: DeviceConfig, placement: RankPlacement) -> tuple[DeviceConfig, bool]:
    """Give a rank its part of the machine's cores. Also returns whether it has to share them.

    Cores are in NUMA order, so a rank's lie together, and the memory that it touches is near them.
    """
    if placement.num_threads:
        return structs.replace(device, num_threads=placement.num_threads, cores=None), False
    num_ranks = placement.local_world_size
    if num_ranks == 1 or placement.local_rank is None:
        return device, False
    if device.cores:
        cores = [[core] for core in device.cores]
        num_usable = len(cores)
    else:
        cores = system.physical_cores()
        num_usable = max(1, system.usable_cores() - device.num_reserved_cores)
    num_threads = device.num_threads or max(1, num_usable // num_ranks)
    if num_threads * num_ranks > num_usable:
        return structs.replace(device, num_threads=num_threads), True
    start = len(cores) * placement.local_rank // num_ranks
    stop = len(cores) * (placement.local_rank + 1) // num_ranks
    own_cpus = tuple(cpu for core in cores[start:stop] for cpu in core)
    return structs.replace(device, cores=own_cpus, num_threads=num_threads), False
