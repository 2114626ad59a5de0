"""Sets a rank up, from a checkpoint's directory to an engine core. Cheap checks come first."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from stoker import models, system
from stoker.checkpoint.description import Json, read_description
from stoker.checkpoint.dtype import choose_dtype
from stoker.checkpoint.tensors import has_shards, read_headers
from stoker.config import Config, DeviceConfig, ModelConfig, Place
from stoker.control import Checksums, Post
from stoker.errors import CheckpointError, UsageError, WillNotFit
from stoker.logs import size
from stoker.messages import MemoryPlan, ModelFacts
from stoker.models.interfaces import Model
from stoker.ops import open_device
from stoker.ops.cards.accelerator import RELEASE_SECONDS, Accelerator
from stoker.pulse import Pulse
from stoker.replica.engine_core import EngineCore
from stoker.replica.forward_runner import ForwardRunner
from stoker.replica.identity import Identity, compute_identity
from stoker.replica.kv_connector.worker import KVConnectorWorker
from stoker.replica.memory_plan import plan_memory
from stoker.replica.ranks import RankChannels
from stoker.replica.shelves import Shelves
from stoker.replica.spec_decode import DraftModelProposer, NgramProposer, Proposer
from stoker.scheduler.budget import MAX_DRAFT_TOKENS, StepTimeModel
from stoker.weights import loader
from stoker.weights.blueprint import Blueprint
from stoker.weights.digest import digest_of
from stoker.weights.quantized import guess_codings, read_scheme
from stoker.weights.quantized.module import Scheme
from stoker.weights.share import Share
from stoker.weights.sources import Checkpoint, Dummy, Source

log = logging.getLogger(__name__)

FREE_MEMORY_POLL_SECONDS = 0.5


class DeclaredModel(NamedTuple):
    """A model whose weights and caches are declared, and need not be loaded."""

    model: Model
    blueprint: Blueprint
    quant_config: Scheme | None
    hf_config: Json
    # Set if the headers were read early, so that the memory plan counts the weights exactly.
    checkpoint: Checkpoint | None = None


@dataclass(frozen=True)
class Prepared:
    """One rank's declared models and memory plan, and the steps that load them.

    Making it needs only config.json, so mistakes show before any weight is downloaded.
    """

    config: Config
    parts: list[DeclaredModel]  # The served model, and then any draft model.
    plan: MemoryPlan
    placement: Post
    shares_cores: bool  # With other ranks on this machine.

    @property
    def model(self) -> Model:
        return self.parts[0].model

    @property
    def facts(self) -> ModelFacts:
        return ModelFacts(self.plan.max_len, self.model.vocab_size, self.model.vocab_size)

    @property
    def local_models(self) -> list[DeclaredModel]:
        """The models that this rank loads. A draft model is small, and runs whole on the driver."""
        return self.parts if self.model.share.place.leads else self.parts[:1]

    def with_plan(self, plan: MemoryPlan) -> "Prepared":
        """Adopt the driver's memory plan, which was made for the driver's machine."""
        if plan.used > self.plan.memory:
            raise WillNotFit(
                f"Rank {self.placement.rank} may use {size(self.plan.memory)}, "
                f"and its driver rank has planned for {size(plan.used)}.",
                "Lower --kv-cache-memory-bytes, or use machines of one size.",
            )
        return replace(self, plan=plan)

    def open_weights(self, directories: Sequence[str | Path]) -> list[Source]:
        """Open each model's checkpoint, and check its headers against the model."""
        if self.config.model.dummy_weights:
            return [Dummy(declared.blueprint) for declared in self.parts]
        sources: list[Source] = [
            declared.checkpoint
            or Checkpoint(read_headers(Path(directory)), declared.blueprint, declared.quant_config)
            for directory, declared in zip(directories, self.parts, strict=True)
        ]
        plan = self.plan
        weights = sum(declared.blueprint.weight_bytes for declared in self.parts)
        if weights - plan.weights > plan.memory - plan.used:
            raise WillNotFit(
                f"The weights take {size(weights)}, and config.json implied {size(plan.weights)}.",
                "Start again: now that they are downloaded, the plan will count them exactly.",
            )
        return sources

    def load_weights(self, sources: list[Source], tick: Callable[[], None]) -> bytes:
        """Load all weights, and return the identity of this rank's blocks in the KV store."""
        self.read_tensors(sources, tick)
        return self.load_matrices(sources, tick).store

    def read_tensors(self, sources: list[Source], tick: Callable[[], None]) -> None:
        """Read the small weights, which need no device."""
        for declared, source in zip(self.local_models, sources, strict=False):
            loader.read_tensors(declared.blueprint, source, tick)

    def load_matrices(self, sources: list[Source], tick: Callable[[], None]) -> Identity:
        """Load the large weights onto the device. Call `read_tensors` first."""
        for declared, source in zip(self.local_models, sources, strict=False):
            loader.load_matrices(declared.blueprint, source, tick)
        self.model.ops.seal()
        return self._compute_identity()

    def digest_matrices(self, sources: list[Source], tick: Callable[[], None]) -> Identity:
        """Return what `load_matrices` would, by hashing the weights without loading them."""
        for declared, source in zip(self.local_models, sources, strict=False):
            loader.digest_matrices(declared.blueprint, source, tick)
        return self._compute_identity()

    def tensor_checksums(self, sources: list[Source]) -> Checksums:
        """For each checkpoint file, a checksum of what this process has read from it."""
        digests = defaultdict(list)
        for declared, source in zip(self.local_models, sources, strict=False):
            if isinstance(source, Checkpoint):
                for (name, _), digest in declared.blueprint.stored_digests.items():
                    files = " or ".join(sorted(map(str, source.files(name))))
                    digests[files].append(digest.hex())
        return {files: digest_of(sorted(each)) for files, each in digests.items()}

    def open_caches(self, heartbeat: Pulse) -> None:
        """Create what a forked worker does not inherit: the kernels' threads and the KV cache."""
        ops = self.model.ops
        plan = self.plan
        ops.start(heartbeat)
        for declared in self.local_models:
            loader.upload_tensors(declared.blueprint)
        for declared in self.local_models:
            for layer in declared.blueprint.caches:
                if layer.stage == self.model.share.place.stage:
                    num_blocks = plan.pools[layer.pool].units
                    layer.value = ops.cache(
                        layer.kind, layer.pool, num_blocks, plan.block_size, plan.cache_dtype
                    )

    def runner(self, channels: RankChannels | None = None) -> ForwardRunner:
        max_decode_tokens = self.config.scheduler.max_seqs
        if self.config.speculation:
            max_decode_tokens += MAX_DRAFT_TOKENS
        enforce_eager = self.config.device.eager
        return ForwardRunner(self.model, self.plan, max_decode_tokens, enforce_eager, channels)

    def make_kv_worker(
        self, identities: list[bytes], channels: RankChannels | None = None
    ) -> KVConnectorWorker | None:
        """This rank's half of the KV connector, or None if there is no KV store."""
        if self.config.store is None:
            return None
        specs = [declared.blueprint for declared in self.parts]
        layout = Shelves(specs, self.plan, self.model.share.place, identities)
        return KVConnectorWorker(layout, channels)

    def lead(
        self,
        heartbeat: Pulse,
        channels: RankChannels | None = None,
        kv_worker: KVConnectorWorker | None = None,
    ) -> EngineCore:
        """Make the engine core, which only a replica's driver rank has."""
        return EngineCore(
            self.config,
            self.plan,
            self.runner(channels),
            time_model=self._make_time_model(),
            heartbeat=heartbeat,
            proposer=self._make_proposer(),
            kv_worker=kv_worker,
        )

    def _compute_identity(self) -> Identity:
        loaded = [(declared.hf_config, declared.blueprint) for declared in self.local_models]
        return compute_identity(loaded, self.plan, self.config.parallel)

    def _make_time_model(self) -> StepTimeModel:
        # A token takes a multiply-add for each active parameter, and these for each earlier token.
        per_context_token = sum(2 * layer.query_width for layer in self.parts[0].blueprint.caches)
        return StepTimeModel(self.model.active_parameters / max(per_context_token, 1))

    def _make_proposer(self) -> Proposer | None:
        config = self.config
        if len(self.parts) == 1:
            return NgramProposer(config.speculation) if config.speculation else None
        draft = self.parts[1].model
        forward = ForwardRunner(draft, self.plan, config.scheduler.max_seqs, config.device.eager)
        cost = draft.active_parameters / self.model.active_parameters
        return DraftModelProposer(forward, self.plan.step_tokens, cost)


def prepare(
    config: Config,
    directories: Sequence[str | Path],
    placement: Post | None = None,
    *,
    patient: bool = False,
) -> Prepared:
    """Declare a rank's models and plan its memory.

    If `patient`, wait a while for an accelerator's memory to become free, as after a restart.
    """
    deadline = time.monotonic() + (RELEASE_SECONDS if patient else 0)
    while True:
        setup = _declare_and_plan(config, directories, placement or Post())
        device = setup.model.ops.card
        if not isinstance(device, Accelerator):
            return setup
        if setup.plan.used <= device.facts.free + device.context_bytes:
            return setup
        if time.monotonic() > deadline:
            raise device.occupied(device.facts.free, setup.plan.used)
        time.sleep(FREE_MEMORY_POLL_SECONDS)


def _declare_and_plan(
    config: Config, directories: Sequence[str | Path], placement: Post
) -> Prepared:
    device_config, shares_cores = _assign_cores(config.device, placement)
    # A cluster shows each rank only its own device.
    num_devices = 1 if placement.threads else placement.neighbours
    ops = open_device(device_config, placement.index or 0, num_devices)
    # `stoker check --device-memory` plans for an accelerator that need not be here.
    is_hypothetical = config.device.memory is not None and config.device.kind != "cpu"
    is_accelerator = is_hypothetical or not ops.card.is_host
    declared: list[DeclaredModel] = []
    for model_config, directory in zip(config.models, map(Path, directories), strict=True):
        is_draft = bool(declared)
        hf_config = read_description(directory, model_config)
        if is_draft or not config.media.enabled:  # A draft model proposes without seeing images.
            hf_config.pop("vision_config", None)
        parallel_state = Share() if is_draft else Share(Place(config.parallel, placement.rank))
        dtype, notice = choose_dtype(hf_config, model_config, directory, accelerator=is_accelerator)
        if notice and placement.rank == 0:
            log.log(logging.WARNING if model_config.dtype else logging.INFO, "%s", notice)
        spec = Blueprint(ops, dtype, parallel_state)
        declared.append(_declare_model(hf_config, model_config, directory, spec))
    model = declared[0].model
    draft = declared[-1].model
    if config.parallel.lockstep and not model.share.lockstep:
        raise UsageError(
            f"{config.model.name} has no experts to share among replicas.",
            "Leave out --enable-expert-parallel.",
        )
    if draft.vocab_size != model.vocab_size:
        raise CheckpointError(
            f"The draft model has {draft.vocab_size:,} tokens, and the model {model.vocab_size:,}.",
            "Choose a draft model with the same vocabulary, or the method ngram.",
        )
    if isinstance(ops.card, Accelerator):
        memory = ops.card.facts.total
    else:
        memory = config.device.memory or system.memory_limit() // placement.neighbours
    plan = plan_memory(config, model, [each.blueprint for each in declared], memory)
    if placement.rank == 0 and plan.step_tokens < (config.scheduler.max_batched_tokens or 0):
        log.info("A step takes at most %s tokens: more would not fit.", f"{plan.step_tokens:,}")
    return Prepared(config, declared, plan, placement, shares_cores)


def _declare_model(
    hf_config: Json, model_config: ModelConfig, directory: Path, spec: Blueprint
) -> DeclaredModel:
    quant_config = read_scheme(directory, hf_config)
    requested = model_config.quantization
    spec.stored_as = quant_config.name if quant_config else None
    if requested in ("w8a8", "w4a8"):
        spec.quantization = requested
    elif requested and not quant_config:
        raise CheckpointError(
            f"{model_config.name} is not stored as {requested}, but as floats.",
            "To quantize its weights as they load, use --quantization w8a8 or w4a8.",
        )
    elif requested not in (None, spec.stored_as):
        raise CheckpointError(
            f"{model_config.name} is not stored as {requested}, but as {spec.stored_as}.",
            "Leave out --quantization: the format is detected.",
        )
    model = models.build(hf_config, spec, model_config.hf_overrides)
    if (quant_config or spec.tie) and not model_config.dummy_weights and has_shards(directory):
        checkpoint = Checkpoint(read_headers(directory), spec, quant_config)
        return DeclaredModel(model, spec, quant_config, hf_config, checkpoint)
    if quant_config:
        spec.codings = guess_codings(quant_config, spec)
    return DeclaredModel(model, spec, quant_config, hf_config)


def _assign_cores(device: DeviceConfig, placement: Post) -> tuple[DeviceConfig, bool]:
    """Give a rank its part of the machine's cores. Also returns whether it has to share them.

    Cores are in NUMA order, so a rank's lie together, and the memory that it touches is near them.
    """
    if placement.threads:
        return structs.replace(device, threads=placement.threads, cores=None), False
    num_ranks = placement.neighbours
    if num_ranks == 1 or placement.index is None:
        return device, False
    if device.cores:
        cores = [[core] for core in device.cores]
        num_usable = len(cores)
    else:
        cores = system.physical_cores()
        num_usable = max(1, system.usable_cores() - device.reserved_cores)
    num_threads = device.threads or max(1, num_usable // num_ranks)
    if num_threads * num_ranks > num_usable:
        return structs.replace(device, threads=num_threads), True
    start = len(cores) * placement.index // num_ranks
    stop = len(cores) * (placement.index + 1) // num_ranks
    own_cpus = tuple(cpu for core in cores[start:stop] for cpu in core)
    return structs.replace(device, cores=own_cpus, threads=num_threads), False
