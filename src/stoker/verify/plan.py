"""Decides what each side loads: which checkpoint, with which flags, and how many of its layers."""

import logging
from pathlib import Path

import psutil
from msgspec.structs import replace

from stoker import system
from stoker.checkpoint.overrides import OUTER_KEYS
from stoker.checkpoint.pooling import is_pooling_model
from stoker.checkpoint.source import find_model, has_tokenizer
from stoker.config import DTYPE_BYTES, Config, ModelConfig, SamplingConfig
from stoker.errors import UsageError, WillNotFit
from stoker.logs import format_bytes
from stoker.ops.devices.accelerator import Accelerator
from stoker.supervisor.preflight import prepare_startup
from stoker.verify import reference_model
from stoker.verify.checkpoint import Checkpoint, describe_changes, find_checkpoint
from stoker.verify.engine_run import NUM_TOP_LOGPROBS
from stoker.verify.first_layers import LayerStack, write_first_layers
from stoker.verify.job import Job
from stoker.verify.served_model import ServedModel

log = logging.getLogger(__name__)

MAX_STEP_TOKENS = 512  # So that the long prompt is computed in chunks.
MIN_LONG_TOKENS = 600
MAX_LONG_TOKENS = 4400  # Enough to pass a window of 4,096.
TOKENS_PAST_WINDOW = 96
MAX_CPU_MULTIPLY_ADDS = 4e12  # For the long prompt: about a minute on one core.
# To locate a difference, both sides hold the model in float32 at once.
BYTES_PER_PARAMETER = 2 * DTYPE_BYTES["float32"]
USABLE_MEMORY_FRACTION = 0.85  # The rest is for activations and logits.
_WINDOW_KEYS = ("sliding_window", "attention_chunk_size", "window_size", "index_topk")


class Plan:
    """The two sides of a verification. Making it needs no weights, so mistakes show at once."""

    def __init__(self, job: Job) -> None:
        self.notes: list[str] = []
        self.config = _adjust_config(job.config)
        self.reference_config = _choose_reference(job)
        self.served = find_checkpoint(self.config.model, weights=False)
        if is_pooling_model(self.served.directory, self.config.model):
            raise UsageError(
                f"{self.served.name} is a pooling model, and stoker verify compares only the "
                "logits of a model that generates.",
                "Use stoker check to check its files. For a decoder with an LM head, "
                "--runner generate compares the layers that it pools.",
            )
        self.reference = find_checkpoint(self.reference_config, weights=False)
        self.tokenizer_dir = self._find_reference_tokenizer(job.accept_overrides)
        model = ServedModel(self.config, self.served)
        self.takes_images = model.takes_images
        if model.text_only_reason:
            self.notes.append(f"No image was compared. {model.text_only_reason}")
        self._device = model.spec.ops.device
        if job.reference_model:
            self._check_same_shapes()
        meta_model = reference_model.build_on_meta(self.reference)
        text_config = meta_model.config.get_text_config(decoder=True)
        sizes = (getattr(text_config, key, None) for key in _WINDOW_KEYS)
        # Past each of these lengths, the model does something else. 0 if it has no such length.
        self.lengths_to_pass = {
            "window": max((size for size in sizes if isinstance(size, int)), default=0),
            "longrope threshold": model.long_sequence_threshold or 0,
        }
        self.stack = LayerStack.of(meta_model)
        self.num_layers = min(job.num_layers or self._fit_layers(), self.stack.num_layers)

    @property
    def long_tokens(self) -> int:
        """The length of the long prompt: past each of `lengths_to_pass` that is affordable."""
        affordable = MAX_LONG_TOKENS
        if self._device.is_host:
            num_parameters = self.stack.num_parameters(self.num_layers)
            affordable = min(affordable, int(MAX_CPU_MULTIPLY_ADDS / num_parameters))
        lengths = (each + TOKENS_PAST_WINDOW for each in self.lengths_to_pass.values())
        return max([MIN_LONG_TOKENS, *(each for each in lengths if each <= affordable)])

    def fetch_weights(self, scratch: Path) -> None:
        """Download the weights. If only some layers are compared, copy those to `scratch`."""
        find_model(self.config.model)
        find_model(self.reference_config)
        if self.num_layers < self.stack.num_layers:
            self._cut_to_first_layers(scratch)

    def _find_reference_tokenizer(self, accept_overrides: bool) -> Path:
        """The reference's own tokenizer, unless it has none or is to take --tokenizer."""
        model = replace(self.reference_config, tokenizer=None, tokenizer_revision=None)
        directory = find_model(model, weights=False)
        flags = self.config.model
        is_overridden = accept_overrides and (flags.tokenizer or flags.tokenizer_revision)
        if has_tokenizer(directory) and not is_overridden:
            return directory
        return Path(prepare_startup(self.config).tokenizer_dir or directory)

    def _check_same_shapes(self) -> None:
        def shapes(checkpoint: Checkpoint) -> dict[str, list[int]]:
            state_dict = reference_model.build_on_meta(checkpoint).state_dict()
            return {name: list(tensor.shape) for name, tensor in state_dict.items()}

        if change := next(describe_changes(shapes(self.served), shapes(self.reference)), None):
            raise UsageError(
                f"{self.reference.name} is a model of another shape: {change}.",
                "--reference-model names the checkpoint that this one was made from.",
            )

    def _fit_layers(self) -> int:
        """How many layers to compare in the memory that is free."""
        stack = self.stack
        memory = min(psutil.virtual_memory().available, system.memory_limit())
        if isinstance(self._device, Accelerator):
            memory = min(memory, self._device.info.free_bytes)
        usable = USABLE_MEMORY_FRACTION * memory

        def describe_need(num_layers: int) -> str:
            needed = stack.num_parameters(num_layers) * BYTES_PER_PARAMETER
            return f"{format_bytes(needed)}, and {format_bytes(usable)} can be used"

        if stack.num_parameters(stack.num_layers) * BYTES_PER_PARAMETER <= usable:
            return stack.num_layers
        if num_layers := stack.choose_first_layers(int(usable / BYTES_PER_PARAMETER)):
            self.notes.append(
                f"Holding the whole model twice in float32 takes {describe_need(stack.num_layers)}."
            )
            return num_layers
        raise WillNotFit(
            f"Comparing even the first layer of {self.served.name} takes {describe_need(1)}.",
            "Free some memory, or use a larger machine.",
        )

    def _cut_to_first_layers(self, scratch: Path) -> None:
        """Replace both sides' checkpoints with copies of their first layers."""
        stack, num_layers = self.stack, self.num_layers
        log.info("Copying the first %d of %d layers", num_layers, stack.num_layers)
        copies: dict[Path, Path] = {}

        def cut(checkpoint: Checkpoint, model: ModelConfig) -> tuple[Checkpoint, ModelConfig]:
            source = checkpoint.directory
            if source not in copies:
                copies[source] = scratch / f"first-layers-{len(copies)}"
                write_first_layers(source, copies[source], stack, num_layers)
            overrides = stack.cut_config(model.hf_overrides, num_layers)
            model = replace(model, name=str(copies[source]), revision=None, hf_overrides=overrides)
            return find_checkpoint(model)._replace(name=checkpoint.name), model

        tokenizer_dir = prepare_startup(self.config).tokenizer_dir
        self.served, model = cut(self.served, self.config.model)
        self.reference, _ = cut(self.reference, self.reference_config)
        self.config = replace(self.config, model=replace(model, tokenizer=tokenizer_dir))
        self.notes.append(
            f"Only the first {num_layers} of {stack.num_layers} layers were compared, with the "
            f"embeddings and the head. Kinds of layer among them: {stack.num_kinds(num_layers)} "
            f"of {stack.num_kinds(stack.num_layers)}. The perplexity of such a part means nothing."
        )


def _adjust_config(config: Config) -> Config:
    """The user's settings, but for those that would change or hide the logprobs to compare."""
    step_tokens = min(config.scheduler.max_num_batched_tokens or MAX_STEP_TOKENS, MAX_STEP_TOKENS)
    return replace(
        config,
        kv_store=None,  # It is the user's, and a hit in it would stand in for the computation.
        scheduler=replace(config.scheduler, max_num_batched_tokens=step_tokens),
        sampling=SamplingConfig(generation_config="vllm"),
        limits=replace(config.limits, max_logprobs=NUM_TOP_LOGPROBS),
        log=replace(config.log, log_stats=False),
    )


def _choose_reference(job: Job) -> ModelConfig:
    """The model that transformers loads: by default the checkpoint as it is stored.

    The overrides that say which architecture it is are kept, since it may not load without them.
    """
    model = job.config.model
    if job.reference_model:
        model = replace(model, name=job.reference_model, revision=None)
    if job.accept_overrides:
        return model
    overrides = {key: value for key, value in model.hf_overrides.items() if key in OUTER_KEYS}
    return replace(model, hf_overrides=overrides)
