"""The check that a model passes before the Transformers backend serves it.

A family may do something that the trace does not see: a mask of its own, a cap on scores, state
between tokens. So a small random copy of the config runs through Stoker and through plain
transformers, and any difference in the logits refuses the model. The reference is transformers'
forward pass over the whole sequence, so a model that is not causal there is refused too.
"""

import random
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from stoker import models
from stoker.checkpoint.hf_config import Json
from stoker.config import DeviceConfig
from stoker.errors import CheckpointError
from stoker.models import standalone
from stoker.models.compare import find_first_difference, relative_errors
from stoker.models.interfaces import Model
from stoker.models.recording import transformers_logits
from stoker.models.transformers.checkpoint import select_declared
from stoker.models.transformers.hf_model import VERSION, describe
from stoker.models.transformers.random_model import build_small_model
from stoker.models.transformers.small_config import NUM_TEXT_TOKENS, special_token_ids
from stoker.ops import open_device
from stoker.ops.interface.quantization import QuantizedTensor
from stoker.weights.sharding import Shape, ShardSpec
from stoker.weights.sources import WeightSource
from stoker.weights.spec import ModelSpec

NUM_TOKENS = 100  # Past every window of the small copy.
# Of a token's logits, relative to their norm. Rounding in float32 gives about 1e-6.
TOLERANCE = 2e-4
_SEED = 0


class SmallCopy(NamedTuple):
    """One small model with the same random weights on both sides."""

    model: Model
    spec: ModelSpec
    hf_model: PreTrainedModel
    special_ids: list[int]


def check_small_copy(hf_config: Json) -> None:
    """Raise CheckpointError unless a small copy of the model agrees with transformers.

    It runs on the CPU, and starts no thread that outlives it if torch is set to one thread.
    """
    subject = f"Stoker will not serve the model type {hf_config['model_type']!r}"
    try:
        difference = _find_difference(make_small_copy(hf_config))
    except Exception as error:
        reason = str(error) if isinstance(error, CheckpointError) else describe(error)
        raise CheckpointError(
            f"{subject}: a small copy of it could not be compared with {VERSION}.", reason
        ) from error
    if difference:
        raise CheckpointError(
            f"{subject}: a small random copy of it differs from {VERSION}, first in {difference}."
        )


def make_small_copy(hf_config: Json, min_window: int = 0) -> SmallCopy:
    """Build a small copy of the model in transformers, and load it into Stoker on the CPU."""
    small, hf_model = build_small_model(hf_config, _SEED, min_window)
    has_kernels = find_spec("stoker.ops._kernels") is not None  # A GPU machine may lack them.
    kernels = None if has_kernels else "reference"
    ops = open_device(DeviceConfig(device_type="cpu", kernels=kernels, num_threads=1))
    spec = ModelSpec(ops, "float32")
    model = models.build(small, spec, model_impl="transformers")
    standalone.load_weights(spec, ModelSource(hf_model, spec))
    return SmallCopy(model, spec, hf_model, special_token_ids(small))


def _find_difference(small: SmallCopy) -> str | None:
    """Where the two sides differ, unless other tokens show that it was chance.

    Rounding may decide a near tie between two experts in different ways. That takes particular
    tokens, while a fault shows on nearly any.
    """
    differing = _differing_sequence(small, _SEED)
    if differing is None:
        return None
    if sum(_differing_sequence(small, _SEED + i) is not None for i in (1, 2, 3)) <= 1:
        return None
    token_ids, chunks, error = differing
    model, spec, hf_model, _ = small
    found = find_first_difference(model, spec, hf_model, token_ids, TOLERANCE, chunks)
    if found is None:
        return f"its logits, when steps are batched or replayed: a relative error of {error:.2g}"
    return str(found)


def _differing_sequence(small: SmallCopy, seed: int) -> tuple[list[int], list[int], float] | None:
    """Run two sequences in one batch. If either differs, return it, the chunks and the error."""
    limit = small.model.context_limit
    length = min(NUM_TOKENS, limit.num_tokens if limit else NUM_TOKENS)
    generator = random.Random(seed)
    sequences = []
    for num_tokens in (length, length // 4):
        token_ids = generator.choices(range(NUM_TEXT_TOKENS), k=num_tokens)
        for special_id in small.special_ids:  # A model may start afresh after one of these.
            token_ids[generator.randrange(num_tokens)] = special_id
        sequences.append(token_ids)
    chunks = [length // 5, 1, 1, length // 14, length // 2]
    actual = standalone.compute_logits(small.model, small.spec, sequences, chunks)
    for token_ids, logits in zip(sequences, actual, strict=True):
        expected = transformers_logits(small.hf_model, token_ids)
        if logits.shape != expected.shape:
            raise CheckpointError(
                f"Its logits have the shape {list(expected.shape)}, not {list(logits.shape)}."
            )
        if not expected.isfinite().any(dim=1).all():
            raise CheckpointError("transformers' own logits for it are not finite.")
        if (error := float(relative_errors(logits, expected).max())) > TOLERANCE:
            return token_ids, chunks, error
    return None


class ModelSource(WeightSource):
    """The weights of a transformers model in memory, under the names that the trace declares."""

    def __init__(self, hf_model: PreTrainedModel, spec: ModelSpec) -> None:
        self._parameters = hf_model.state_dict()
        self._spec = spec

    def stored_bytes(self, name: str, shape: Shape) -> int:
        return select_declared(self._spec, self._parameters, name).nbytes

    def read_chunks(
        self, name: str, shape: Shape, shard: ShardSpec | None = None
    ) -> Iterator[Tensor]:
        tensor = select_declared(self._spec, self._parameters, name)
        yield tensor.reshape(shape or (1,)).float().contiguous()

    def read_quantized(
        self, name: str, shape: Shape, shard: ShardSpec | None = None
    ) -> QuantizedTensor:
        raise NotImplementedError("The small copy is not quantized.")
