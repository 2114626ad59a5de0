"""From a checkpoint's folder to a replica that can step. All that is cheap is checked first."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from stoker import models, system
from stoker.checkpoint.description import Json, read_description
from stoker.checkpoint.dtype import choose_dtype
from stoker.checkpoint.tensors import has_shards, read_headers
from stoker.config import Config, ModelConfig, Place
from stoker.control import Checksums, Post
from stoker.errors import CheckpointError, UsageError, WillNotFit
from stoker.logs import size
from stoker.messages import MemoryPlan, ModelFacts
from stoker.models.interfaces import Model
from stoker.ops import open_device
from stoker.ops.cards.accelerator import RELEASE_SECONDS, Accelerator
from stoker.pulse import Pulse
from stoker.replica.drafters import MAX_GUESSES, Drafter, ModelDrafter, NgramDrafter
from stoker.replica.identity import Identity, rank_identity
from stoker.replica.peers import Peers
from stoker.replica.placement import own_device
from stoker.replica.plan import plan_memory
from stoker.replica.replica import Replica
from stoker.replica.runner import Runner
from stoker.replica.shelves import Shelves
from stoker.replica.transfers import Transfers
from stoker.scheduler.budget import Pace
from stoker.weights import loader
from stoker.weights.blueprint import Blueprint
from stoker.weights.digest import digest_of
from stoker.weights.quantized import guess_codings, read_scheme
from stoker.weights.quantized.module import Scheme
from stoker.weights.share import Share
from stoker.weights.sources import Checkpoint, Dummy, Source

log = logging.getLogger(__name__)


class Part(NamedTuple):
    model: Model
    blueprint: Blueprint
    scheme: Scheme | None
    description: Json
    opened: Checkpoint | None = None  # Already, for the plan to count the weights exactly.


@dataclass(frozen=True)
class Prepared:
    """The model and any draft of it, declared and planned. They needed only config.json."""

    config: Config
    parts: list[Part]
    plan: MemoryPlan
    post: Post
    crowded: bool

    @property
    def model(self) -> Model:
        return self.parts[0].model

    @property
    def facts(self) -> ModelFacts:
        return ModelFacts(self.plan.max_len, self.model.vocab_size, self.model.vocab_size)

    def under(self, plan: MemoryPlan) -> "Prepared":
        """With the leader's plan, which was made for the leader's machine."""
        if plan.used > self.plan.memory:
            raise WillNotFit(
                f"Rank {self.post.rank} may use {size(self.plan.memory)}, "
                f"and its leader has planned for {size(plan.used)}.",
                "Lower --kv-cache-memory-bytes, or use machines of one size.",
            )
        return replace(self, plan=plan)

    def open_weights(self, folders: Sequence[str | Path]) -> list[Source]:
        """Checks every header against the model, and reads no matrix."""
        if self.config.model.dummy_weights:
            return [Dummy(part.blueprint) for part in self.parts]
        sources: list[Source] = [
            part.opened or Checkpoint(read_headers(Path(folder)), part.blueprint, part.scheme)
            for folder, part in zip(folders, self.parts, strict=True)
        ]
        plan, weights = self.plan, sum(part.blueprint.weight_bytes for part in self.parts)
        if weights - plan.weights > plan.memory - plan.used:
            raise WillNotFit(
                f"The weights take {size(weights)}, and config.json implied {size(plan.weights)}.",
                "Start again: now that they are downloaded, the plan will count them exactly.",
            )
        return sources

    def load_weights(self, sources: list[Source], tick: Callable[[], None]) -> bytes:
        """Gives the identity of this rank's blocks in the KV store."""
        self.read_tensors(sources, tick)
        return self.load_matrices(sources, tick).store

    def read_tensors(self, sources: list[Source], tick: Callable[[], None]) -> None:
        """The small weights, which need no device."""
        for part, source in zip(self.held, sources, strict=False):
            loader.read_tensors(part.blueprint, source, tick)

    def load_matrices(self, sources: list[Source], tick: Callable[[], None]) -> Identity:
        """After `read_tensors`."""
        for part, source in zip(self.held, sources, strict=False):
            loader.load_matrices(part.blueprint, source, tick)
        self.model.ops.seal()
        return self._identity()

    def digest_matrices(self, sources: list[Source], tick: Callable[[], None]) -> Identity:
        """Gives what `load_matrices` would, and loads nothing."""
        for part, source in zip(self.held, sources, strict=False):
            loader.digest_matrices(part.blueprint, source, tick)
        return self._identity()

    def tensor_checksums(self, sources: list[Source]) -> Checksums:
        """Of what this process has read from each shard."""
        digests = defaultdict(list)
        for part, source in zip(self.held, sources, strict=False):
            if isinstance(source, Checkpoint):
                for (name, _), digest in part.blueprint.stored_digests.items():
                    digests[" or ".join(sorted(map(str, source.files(name))))].append(digest.hex())
        return {files: digest_of(sorted(each)) for files, each in digests.items()}

    def open_caches(self, pulse: Pulse) -> None:
        """What a worker has to itself: threads and a cache."""
        ops, plan = self.model.ops, self.plan
        ops.start(pulse)
        for part in self.held:
            loader.upload_tensors(part.blueprint)
        for cache in (cache for part in self.held for cache in part.blueprint.caches):
            if cache.stage == self.model.share.place.stage:
                units = plan.pools[cache.pool].units
                cache.value = ops.cache(
                    cache.kind, cache.pool, units, plan.block_size, plan.cache_dtype
                )

    def runner(self, peers: Peers | None = None) -> Runner:
        config = self.config
        rows = config.scheduler.max_seqs + MAX_GUESSES * bool(config.speculation)
        return Runner(self.model, self.plan, rows, config.device.eager, peers)

    def transfers(self, digests: list[bytes], peers: Peers | None = None) -> Transfers | None:
        if self.config.store is None:
            return None
        blueprints = [part.blueprint for part in self.parts]
        return Transfers(Shelves(blueprints, self.plan, self.model.share.place, digests), peers)

    def lead(
        self, pulse: Pulse, peers: Peers | None = None, transfers: Transfers | None = None
    ) -> Replica:
        runner, pace, drafter = self.runner(peers), self._pace(), self._drafter()
        return Replica(self.config, runner, self.plan, pace, pulse, drafter, transfers)

    @property
    def held(self) -> list[Part]:
        """A draft is small, and runs whole on the leader."""
        return self.parts if self.model.share.place.leads else self.parts[:1]

    def _identity(self) -> Identity:
        held = [(part.description, part.blueprint) for part in self.held]
        return rank_identity(held, self.plan, self.config.parallel)

    def _pace(self) -> Pace:
        per_key = sum(2 * cache.query_width for cache in self.parts[0].blueprint.caches)
        return Pace(self.model.active_parameters / max(per_key, 1))

    def _drafter(self) -> Drafter | None:
        config = self.config
        if len(self.parts) == 1:
            return NgramDrafter(config.speculation) if config.speculation else None
        target, draft = self.parts
        runner = Runner(draft.model, self.plan, config.scheduler.max_seqs, config.device.eager)
        cost = draft.model.active_parameters / target.model.active_parameters
        return ModelDrafter(runner, draft.model.ops, self.plan.step_tokens, cost)


def prepare(
    config: Config,
    folders: Sequence[str | Path],
    post: Post | None = None,
    *,
    patient: bool = False,
) -> Prepared:
    """If `patient`, an accelerator has a while to become free."""
    deadline = time.monotonic() + RELEASE_SECONDS * patient
    while True:
        prepared = _prepare(config, folders, post or Post())
        card = prepared.model.ops.card
        if not isinstance(card, Accelerator):
            return prepared
        if prepared.plan.used <= card.facts.free + card.context_bytes:
            return prepared
        if time.monotonic() > deadline:
            raise card.occupied(card.facts.free, prepared.plan.used)
        time.sleep(0.5)


def _prepare(config: Config, folders: Sequence[str | Path], post: Post) -> Prepared:
    layout = config.parallel
    device, crowded = own_device(config.device, post)
    needed = 1 if post.threads else post.neighbours  # A cluster shows each rank only its own.
    ops, parts = open_device(device, post.index or 0, needed), list[Part]()
    # `stoker check --device-memory` plans for an accelerator that need not be here.
    planned_for = config.device.memory is not None and config.device.kind != "cpu"
    accelerator = planned_for or not ops.card.is_host
    for settings, folder in zip(config.models, folders, strict=True):
        description = read_description(Path(folder), settings)
        if parts or not config.media.enabled:  # A draft guesses blind.
            description.pop("vision_config", None)
        share = Share() if parts else Share(Place(layout, post.rank))
        dtype, notice = choose_dtype(description, settings, Path(folder), accelerator=accelerator)
        if notice and not post.rank:
            log.log(logging.WARNING if settings.dtype else logging.INFO, "%s", notice)
        parts.append(_declare(description, settings, Path(folder), Blueprint(ops, dtype, share)))
    model, draft = parts[0].model, parts[-1].model
    if layout.lockstep and not model.share.lockstep:
        raise UsageError(
            f"{config.model.name} has no experts to share among replicas.",
            "Leave out --enable-expert-parallel.",
        )
    if draft.vocab_size != model.vocab_size:
        raise CheckpointError(
            f"The draft model has {draft.vocab_size:,} tokens, and the model {model.vocab_size:,}.",
            "Choose a draft with the same vocabulary, or the method ngram.",
        )
    memory = config.device.memory or system.memory_limit() // post.neighbours
    memory = ops.card.facts.total if isinstance(ops.card, Accelerator) else memory
    blueprints = [part.blueprint for part in parts]
    plan = plan_memory(config, model, blueprints, memory)
    if not post.rank and plan.step_tokens < (config.scheduler.max_batched_tokens or 0):
        log.info("A step takes at most %s tokens: more would not fit.", f"{plan.step_tokens:,}")
    return Prepared(config, parts, plan, post, crowded)


def _declare(description: Json, settings: ModelConfig, folder: Path, blueprint: Blueprint) -> Part:
    scheme, asked = read_scheme(folder, description), settings.quantization
    blueprint.stored_as = scheme.name if scheme else None
    if asked in ("w8a8", "w4a8"):
        blueprint.quantization = asked
    elif asked and not scheme:
        raise CheckpointError(
            f"{settings.name} is not stored as {asked}, but as floats.",
            "To round its weights as they load, use --quantization w8a8 or w4a8.",
        )
    elif asked not in (None, blueprint.stored_as):
        raise CheckpointError(
            f"{settings.name} is not stored as {asked}, but as {blueprint.stored_as}.",
            "Leave out --quantization: the format is detected.",
        )
    model = models.build(description, blueprint, settings.hf_overrides)
    if (scheme or blueprint.tie) and not settings.dummy_weights and has_shards(folder):
        opened = Checkpoint(read_headers(folder), blueprint, scheme)
        return Part(model, blueprint, scheme, description, opened)
    if scheme:
        blueprint.codings = guess_codings(scheme, blueprint)
    return Part(model, blueprint, scheme, description)
