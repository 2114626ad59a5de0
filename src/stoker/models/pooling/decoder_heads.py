"""The heads that take the place of a decoder's LM head when it pools."""

import torch
from torch import Tensor

from stoker.checkpoint.hf_config import Json
from stoker.checkpoint.pooling import PoolingSpec
from stoker.errors import CheckpointError, UsageError
from stoker.models.interfaces import Model
from stoker.models.pooling.layers import Dense, Head, HeadLayer
from stoker.weights.sharding import ShardSpec
from stoker.weights.spec import ModelSpec, ParamScope, Weight


class TokenLogits:
    """A few tokens' logits, for which only their rows of the LM head are loaded."""

    def __init__(self, model: Model, spec: ModelSpec, pooling: PoolingSpec) -> None:
        if not model.lm_head_parts.is_plain:
            raise CheckpointError(
                "The model's logits are more than a product with its LM head, so Stoker cannot "
                "score by tokens with it."
            )
        if max(pooling.score_token_ids) >= model.vocab_size:
            raise UsageError(
                f"The score's token id {max(pooling.score_token_ids)} is out of vocabulary.",
                f"This model's ids are 0 to {model.vocab_size - 1}.",
            )
        self._spec = spec
        self._subtracts = pooling.subtracts_logits
        self._token_ids = sorted(set(pooling.score_token_ids))
        self._columns = [self._token_ids.index(each) for each in pooling.score_token_ids]
        ((name, self._stored_shape),) = model.lm_head_parts.matrix.parts.items()
        self._weight = self._declare(name)

    def __call__(self, x: Tensor) -> Tensor:
        logits = self._spec.ops.linear(x, self._weight.value)
        columns = [logits[:, index] for index in self._columns]
        return torch.stack([columns[1] - columns[0]] if self._subtracts else columns, dim=1)

    def read_from(self, name: str) -> None:
        """Take the rows from another tensor."""
        self._spec.withdraw([self._weight])
        self._weight = self._declare(name)

    def _declare(self, name: str) -> Weight:
        vocab_size, hidden_size = self._stored_shape
        rows = ShardSpec(0, tuple(range(each, each + 1) for each in self._token_ids))
        return ParamScope(self._spec).declare_matrix(
            {name: vocab_size}, hidden_size, dtype="float32", shards=[rows]
        )


def replace_lm_head(model: Model, spec: ModelSpec, pooling: PoolingSpec, hf_config: Json) -> Head:
    """Withdraw the declaration of the LM head, and declare any classifier."""
    has_score = pooling.head in ("sequence", "token")
    spec.withdraw(model.lm_head_parts.own_weights)
    spec.weight_map.ignore(r"(.+\.)?lm_head\..*")
    if not has_score:
        spec.weight_map.ignore(r"(score|classifier)\..*")
    spec.weight_map.add_aliases("model.", "")  # A base model is saved without the prefix.

    token_logits = TokenLogits(model, spec, pooling) if pooling.head == "lm_head" else None
    if tied := spec.tied_head:

        def untie() -> None:
            if token_logits:
                token_logits.read_from(f"{tied.head_prefix}weight")

        spec.tied_head = tied._replace(untie=untie)

    layers: list[HeadLayer] = [token_logits] if token_logits else []
    if has_score:
        has_bias = pooling.head == "token" and hf_config.get("token_classification_bias", True)
        scope = ParamScope(spec) / "score"
        layers.append(Dense(scope, model.hidden_size, len(pooling.labels), bias=bool(has_bias)))
    return Head(layers, "lasttoken")
