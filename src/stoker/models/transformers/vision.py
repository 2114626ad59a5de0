"""Gives a model on the Transformers backend its vision tower, if images work with it."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from msgspec import structs
from PIL import Image
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from stoker.checkpoint.hf_config import Json
from stoker.checkpoint.hf_processor import HfProcessor, has_processor_files
from stoker.errors import CheckpointError, UsageError
from stoker.ipc.model_info import ImageSupport
from stoker.models.interfaces import Model
from stoker.models.transformers.hf_model import describe, load_config, model_class
from stoker.models.transformers.model import TransformersModel
from stoker.models.transformers.vision_check import (
    TowerFacts,
    check_images,
    first_branch,
    image_token_id,
)
from stoker.models.transformers.vision_tower import ATTENTION_ROWS, HfTower
from stoker.weights.spec import ModelSpec

# Memory is planned for the most that the processor makes of these: a phone's photograph, a square
# and a strip. The margin is for the shapes between them.
_LARGE_SIZES = ((4032, 3024), (2304, 2304), (2304, 576))
_MARGIN = 1.25
# The least and the most of options with few values, which a request may therefore choose freely.
_OPTION_RANGES = {"max_soft_tokens": (70, 1120)}
_TOWER_NAME = re.compile(r"(?!.*audio).*(vis(ion|ual)|image|projector|connector).*")
_FLOAT32_BYTES = 4


class Vision(NamedTuple):
    """A model's encoder and what an API server needs for it, or else the reason for having none."""

    encoder: HfTower | None = None
    images: ImageSupport | None = None
    text_only_reason: str = ""


def build_vision(
    model: Model,
    hf_config: Json,
    spec: ModelSpec,
    directory: Path,
    options: Json,
    *,
    is_config_only: bool,
) -> Vision:
    """Check that images would give what transformers gives, and if so declare the tower's weights.

    `options` are the server's mm_processor_kwargs. `is_config_only` means that the model has no
    weights anywhere, and so can only be planned.
    """
    assert isinstance(model, TransformersModel)
    config = load_config(hf_config)
    if not _is_image_text_model(config):
        return Vision()
    if is_config_only and not has_processor_files(directory):
        _declare_tower(config, _guess_roots(model.hf_model), spec)
        return Vision(
            text_only_reason="There are no processor files here. Published checkpoints have them, "
            "so the plan counts the vision tower's weights, though not its activations."
        )
    try:
        token_id = image_token_id(config)
        processor = HfProcessor(directory)
        _check_options(processor, options)
        smallest, largest = _extreme_options(processor)
        facts = check_images(hf_config, processor, options | smallest)
        images = _measure_support(processor, largest | options, token_id, facts)
        if facts.overrides_window:
            images = _limit_to_window(images, config, processor, options)
    except UsageError:
        raise
    except Exception as error:  # The model still takes text, whatever transformers has raised.
        if isinstance(error, CheckpointError):
            reason = f"{str(error)[0].lower()}{str(error)[1:].rstrip('.')}."
        else:
            reason = f"its processor or its tower fails with {describe(error)}"
        reason = reason.replace(str(directory), "the model's directory")  # Clients see it too.
        return Vision(text_only_reason=f"It is served as text only, because {reason}")

    tower = _declare_tower(config, facts.roots, spec)
    model.set_full_attention_causal(facts.full_attention_is_causal)
    tower.bidirectional = facts.bidirectional
    tower.max_item_tokens = images.max_item_tokens
    tower.activation_bytes = _activation_bytes(
        tower, facts, images.max_item_values, spec.ops.num_threads
    )
    return Vision(tower, images)


def _declare_tower(config: PreTrainedConfig, roots: set[str], spec: ModelSpec) -> HfTower:
    tower = HfTower(config, roots, spec)
    for weight in (*tower.matrices.values(), *tower.tensors.values()):
        weight.is_local = spec.parallel_state.rank_info.tp_rank == 0  # Only the driver encodes.
    return tower


def _guess_roots(hf_model: PreTrainedModel) -> set[str]:
    """The modules that encode an image, by their names, for want of an image to run them on."""
    parameters = dict(hf_model.named_parameters(remove_duplicate=False))
    table = hf_model.get_input_embeddings().get_parameter("weight")
    table_name = next(name for name, each in parameters.items() if each is table)
    branches = {first_branch(name, table_name) for name in parameters if name != table_name}
    return set(filter(_TOWER_NAME.fullmatch, branches))


def _is_image_text_model(config: PreTrainedConfig) -> bool:
    """Some classes serve text-only checkpoints too, whose configs then have no tower."""
    name = model_class(config).__name__
    if name not in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values():
        return False
    return bool(config.sub_configs) and getattr(config, "vision_config", True) is not None


def _check_options(processor: HfProcessor, options: Json) -> None:
    """Refuse to start with options that are at fault, and not the processor."""
    if unknown := [name for name in options if name not in processor.option_names]:
        raise UsageError(
            f"--mm-processor-kwargs has {unknown[0][:60]!r}, which this model does not take.",
            f"It takes {', '.join(processor.option_names)}.",
        )
    if options:
        images = [Image.new("RGB", (256, 256))]
        processor(processor.marker, images, {})
        try:
            processor(processor.marker, images, options)
        except Exception as error:
            raise UsageError(f"--mm-processor-kwargs is not valid: {describe(error)}") from None


def _extreme_options(processor: HfProcessor) -> tuple[Json, Json]:
    """The options for the cheapest images and for the largest, among `_OPTION_RANGES`."""
    names = _OPTION_RANGES.keys() & processor.option_names
    return (
        {name: min(_OPTION_RANGES[name]) for name in names},
        {name: max(_OPTION_RANGES[name]) for name in names},
    )


def _measure_support(
    processor: HfProcessor, options: Json, token_id: int, facts: TowerFacts
) -> ImageSupport:
    num_tokens, num_values = _measure_largest(processor, options)
    return ImageSupport(
        marker=processor.marker,
        token_text=processor.tokenizer.convert_ids_to_tokens(token_id),
        token_id=token_id,
        option_names=processor.option_names,
        takes_one_image=facts.takes_one_image,
        max_item_tokens=math.ceil(_MARGIN * num_tokens),
        max_item_values=math.ceil(_MARGIN * num_values),
    )


def _measure_largest(processor: HfProcessor, options: Json) -> tuple[int, int]:
    """The most tokens, and the most elements of arrays, that the processor makes of an image."""
    num_tokens = num_values = 0
    for size in _LARGE_SIZES:
        output = processor(processor.marker, [Image.new("RGB", size)], options)
        num_tokens = max(num_tokens, output.text_inputs["input_ids"].numel())
        num_values = max(num_values, sum(each.numel() for each in output.image_inputs.values()))
    return num_tokens, num_values


def _limit_to_window(
    images: ImageSupport, config: PreTrainedConfig, processor: HfProcessor, options: Json
) -> ImageSupport:
    """Take only images that fit in the sliding window. The server's own options must give those."""
    window = config.get_text_config().sliding_window
    if images.max_item_tokens <= window:
        return images
    num_tokens, _ = _measure_largest(processor, options)
    if num_tokens > window:
        raise CheckpointError(
            f"an image of {num_tokens:,} tokens would attend to itself beyond the sliding window "
            f"of {window:,}, which --mm-processor-kwargs for smaller images would avoid"
        )
    return structs.replace(images, max_item_tokens=window)


def _activation_bytes(tower: HfTower, facts: TowerFacts, num_values: int, num_threads: int) -> int:
    """An estimate of the tower's peak memory, if its layers are those of a transformer."""
    # Each layer has one matrix with more columns than rows, which is its MLP's second.
    shapes = Counter(
        each.shape for each in tower.matrices.values() if each.shape[0] < each.shape[1]
    )
    (hidden_size, mlp_size), num_layers = shapes.most_common(1)[0] if shapes else ((0, 0), 0)
    # An MLP's input and output of its activation, and a few copies of the residual stream.
    floats_per_row = 2 * mlp_size + 8 * hidden_size
    if facts.keeps_hidden_states:
        floats_per_row += num_layers * hidden_size
    num_rows = num_values * facts.rows_per_value
    bytes_per_row = _FLOAT32_BYTES * floats_per_row
    if facts.mask_bytes:  # The whole mask, and each thread's rows of it as floats.
        rows_as_floats = num_threads * min(2 * ATTENTION_ROWS, num_rows)
        bytes_per_row += math.ceil(facts.mask_bytes * num_rows + _FLOAT32_BYTES * rows_as_floats)
    # The inputs are there twice, as they came and as the tower has rearranged them.
    return math.ceil(2 * _FLOAT32_BYTES * num_values + num_rows * bytes_per_row)
