"""Checks on a small random copy of a model that prompts with images agree with transformers.

Stoker processes and encodes each image alone, and puts its embeddings in place of placeholder
tokens. A family may do more: give an image's tokens other positions, add features to later layers,
or attend to the image from outside the prompt. Only a comparison finds all such ways.
"""

import re
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig

from stoker.checkpoint.hf_config import Json
from stoker.checkpoint.hf_processor import HfProcessor, ProcessorOutput
from stoker.errors import CheckpointError
from stoker.ipc.engine_messages import MultiModalItem
from stoker.ipc.palette import pack_arrays
from stoker.models.compare import relative_errors
from stoker.models.standalone import StandaloneRunner, load_weights
from stoker.models.transformers.hf_model import load_config
from stoker.models.transformers.model import TransformersModel
from stoker.models.transformers.self_check import TOLERANCE, ModelSource, make_small_copy
from stoker.models.transformers.small_config import NUM_TEXT_TOKENS
from stoker.models.transformers.vision_tower import (
    HfTower,
    as_embeddings,
    image_features,
    use_sdpa_in_towers,
)
from stoker.weights.spec import ModelSpec

# Narrow, so that a processor makes few tiles of them, and unequal, so that a batch is padded.
_IMAGE_SIZES = ((288, 72), (70, 300))
_FIRST_TEXT_ID = 64  # The small copy's special tokens are below it, or past its text.
_TOKEN_ID_KEY = re.compile(r".*_token_(id|index)")
_START_TOKEN_KEY = re.compile(r"(vision|image)_start_token_id")
_END_TOKEN_KEY = re.compile(r"(vision|image)_end_token_id")


class TowerFacts(NamedTuple):
    """What running the small copy has shown about the real model."""

    roots: set[str]  # The names of the modules and parameters that encode an image.
    rows_per_value: float  # The patches that the tower sees, for each element of its inputs.
    keeps_hidden_states: bool  # Those of every layer, until the image is encoded.
    mask_bytes: int  # Of each entry of the attention mask that it builds, or 0 without one.
    bidirectional: bool = False
    full_attention_is_causal: bool = False  # An image is bidirectional only in sliding windows.
    # An image sees all of itself, even beyond a sliding window. Stoker's kernels never do.
    overrides_window: bool = False
    takes_one_image: bool = False


class _TowerRecorder(TorchFunctionMode):
    """Records the tensors that operations compute with, and the sizes that decide its memory."""

    def __init__(self) -> None:
        super().__init__()
        self.used_ids: set[int] = set()
        self.max_rows = 0  # Of a linear layer.
        self.mask_bytes = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):  # Asking for a dtype or a device is no use of the values.
            self.used_ids.update(map(id, tree_leaves((args, kwargs))))
        if func is functional.linear:
            self.max_rows = max(self.max_rows, result.shape[:-1].numel())
        if func is functional.scaled_dot_product_attention:
            mask = args[3] if args[3:] else (kwargs or {}).get("attn_mask")
            self.mask_bytes = max(self.mask_bytes, 0 if mask is None else mask.element_size())
        return result


@torch.no_grad()
def check_images(hf_config: Json, processor: HfProcessor, options: Json) -> TowerFacts:
    """Find how the model takes images, or raise a CheckpointError that completes "because"."""
    images = [_noise(*size) for size in _IMAGE_SIZES]
    alone = [processor(processor.marker, [image], options) for image in images]
    try:
        return _compare(_Comparison(hf_config), hf_config, processor, options, images, alone)
    except CheckpointError:
        if not getattr(load_config(hf_config).get_text_config(), "sliding_window", None):
            raise
    # The small copy's windows are shorter than an image, and the real ones may not be.
    longest = max(each.text_inputs["input_ids"].numel() for each in alone)
    comparison = _Comparison(hf_config, min_window=longest)
    facts = _compare(comparison, hf_config, processor, options, images, alone)
    return facts._replace(overrides_window=True)


def _compare(
    comparison: "_Comparison",
    hf_config: Json,
    processor: HfProcessor,
    options: Json,
    images: list[Image.Image],
    alone: list[ProcessorOutput],
) -> TowerFacts:
    """Try each way of taking images that Stoker has. `alone` is each image processed by itself."""
    facts = comparison.add_tower(alone[0].image_inputs)
    embeddings = [comparison.encode(each) for each in alone]

    # A chat template writes these if the processor does not, and a model may look for them.
    before, after = (
        "" if (token := _find_token(hf_config, key, processor)) in alone[0].text else token
        for key in (_START_TOKEN_KEY, _END_TOKEN_KEY)
    )
    problem = ""
    for num_images in (2, 1):
        template = "One two three" + f"{before}{{}}{after} four" * num_images + " five six."
        whole = processor(
            template.format(*[processor.marker] * num_images), images[:num_images], options
        )
        assembled = template.format(*(each.text for each in alone))
        token_ids = processor.tokenizer(assembled, add_special_tokens=False)["input_ids"]
        if token_ids != whole.text_inputs["input_ids"][0].tolist():
            problem = "its processor changes the text around an image"
            continue
        expected = comparison.transformers_logits(whole)
        for bidirectional, full_is_causal in ((False, False), (True, False), (True, True)):
            facts = facts._replace(
                bidirectional=bidirectional, full_attention_is_causal=full_is_causal
            )
            actual = comparison.stoker_logits(whole, torch.cat(embeddings[:num_images]), facts)
            error = float(relative_errors(actual, expected).max())
            if error <= TOLERANCE:
                return facts._replace(takes_one_image=num_images == 1)
        problem = (
            "an image does more in it than replace its placeholders' embeddings, such as change "
            f"positions or feed later layers: a small copy differs from transformers by {error:.2g}"
        )
    raise CheckpointError(problem)


def image_token_id(config: PreTrainedConfig) -> int:
    """The id of the placeholder token."""
    token_id = getattr(config, "image_token_id", None)
    if not isinstance(token_id, int):
        raise CheckpointError("its config.json has no image_token_id")
    return token_id


def _find_token(hf_config: Json, key: re.Pattern[str], processor: HfProcessor) -> str:
    """The text of the token whose id config.json has under such a key, or else ""."""
    token_id = next((value for name, value in hf_config.items() if key.fullmatch(name)), None)
    if not isinstance(token_id, int):
        return ""
    return processor.tokenizer.convert_ids_to_tokens(token_id) or ""


def _noise(width: int, height: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


class _Comparison:
    """The small copy in transformers and in Stoker. It takes the real processor's outputs."""

    def __init__(self, hf_config: Json, min_window: int = 0) -> None:
        small = make_small_copy(hf_config, min_window)
        assert isinstance(small.model, TransformersModel)
        self._model, self._spec, self._hf_model = small.model, small.spec, small.hf_model
        use_sdpa_in_towers(self._hf_model)
        real_config, config = load_config(hf_config), self._hf_model.config
        self._placeholder_id = image_token_id(real_config)
        self._special_ids = {
            getattr(real_config, key): value
            for key, value in config.to_dict().items()
            if _TOKEN_ID_KEY.fullmatch(key) and isinstance(getattr(real_config, key, None), int)
        }
        self._special_ids[self._placeholder_id] = image_token_id(config)

    def add_tower(self, image_inputs: dict[str, Tensor]) -> TowerFacts:
        """Find the weights that encode an image, and load Stoker's tower with them."""
        owners = (self._hf_model, self._hf_model.base_model)
        if not any(hasattr(each, "get_image_features") for each in owners):
            raise CheckpointError("its images do not become embeddings of the prompt")
        with _TowerRecorder() as recorder:
            features = image_features(self._hf_model, image_inputs)
            as_embeddings(features)
        parameters = dict(self._hf_model.named_parameters(remove_duplicate=False))
        table = self._hf_model.get_input_embeddings().weight
        if id(table) in recorder.used_ids:
            raise CheckpointError("its vision tower uses the language model's embeddings")
        table_name = next(name for name, each in parameters.items() if each is table)
        roots = {
            first_branch(name, table_name)
            for name, parameter in parameters.items()
            if id(parameter) in recorder.used_ids
        }
        spec = ModelSpec(self._spec.ops, "float32")
        self._tower = HfTower(self._hf_model.config, roots, spec)
        load_weights(spec, ModelSource(self._hf_model, self._spec))
        num_values = sum(each.numel() for each in image_inputs.values())
        keeps_hidden_states = getattr(features, "hidden_states", None) is not None
        return TowerFacts(
            roots, recorder.max_rows / num_values, keeps_hidden_states, recorder.mask_bytes
        )

    def encode(self, image: ProcessorOutput) -> Tensor:
        """An image's embeddings, as a worker computes them."""
        num_embeds = int((image.text_inputs["input_ids"] == self._placeholder_id).sum())
        arrays = pack_arrays({name: each.numpy() for name, each in image.image_inputs.items()})
        layers = self._tower.encode(MultiModalItem(0, num_embeds, b"", arrays))
        try:
            while True:
                next(layers)
        except StopIteration as finished:
            embeddings: Tensor = finished.value
            return embeddings

    def transformers_logits(self, prompt: ProcessorOutput) -> Tensor:
        token_ids = torch.tensor([self._small_ids(prompt)])
        inputs = prompt.text_inputs | prompt.image_inputs | {"input_ids": token_ids}
        logits: Tensor = self._hf_model(**inputs, use_cache=False).logits[0]
        return logits

    def stoker_logits(
        self, prompt: ProcessorOutput, embeddings: Tensor, facts: TowerFacts
    ) -> Tensor:
        real_ids = prompt.text_inputs["input_ids"][0].tolist()
        mm_embeds = []
        row = 0
        for is_placeholder, run in groupby(real_ids, self._placeholder_id.__eq__):
            length = len(list(run))
            if is_placeholder:
                mm_embeds.append((row, embeddings[:length]))
                embeddings = embeddings[length:]
            row += length
        self._model.set_full_attention_causal(facts.full_attention_is_causal)
        runner = StandaloneRunner(self._model, self._spec, [self._small_ids(prompt)])
        return runner.run({0: range(row)}, mm_embeds, bidirectional_mm=facts.bidirectional)

    def _small_ids(self, prompt: ProcessorOutput) -> list[int]:
        """The prompt in the small copy's vocabulary."""
        num_text_ids = NUM_TEXT_TOKENS - _FIRST_TEXT_ID
        return [
            self._special_ids.get(token_id, _FIRST_TEXT_ID + token_id % num_text_ids)
            for token_id in prompt.text_inputs["input_ids"][0].tolist()
        ]


def first_branch(name: str, other: str) -> str:
    """The shortest prefix of a dotted name that is not also a prefix of `other`."""
    parts, other_parts = name.split("."), other.split(".")
    length = next(n for n in range(1, len(parts) + 1) if parts[:n] != other_parts[:n])
    return ".".join(parts[:length])
