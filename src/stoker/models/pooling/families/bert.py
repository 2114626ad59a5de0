"""BERT: learned positions and token types, and a LayerNorm after each residual sum."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from stoker.models.config import Count, EvenSize, SmallCount
from stoker.models.layers.layernorm import LayerNorm
from stoker.models.layers.linear import Linear
from stoker.models.pooling.encoder import (
    ACTIVATIONS,
    Encoder,
    EncoderConfig,
    EncoderLayer,
    HiddenActivation,
    check_heads,
    declare_table,
)
from stoker.models.pooling.layers import Dense, Head
from stoker.ops.interface import EncoderBatch
from stoker.weights.spec import ParamScope

PREFIX = "bert"
HEADS = r"(cls|pooler|classifier|qa_outputs)\..*"


class Config(EncoderConfig, kw_only=True):
    """The keys and defaults of transformers' `BertConfig`."""

    vocab_size: Count = 30522
    hidden_size: EvenSize = 768
    intermediate_size: EvenSize = 3072
    num_hidden_layers: SmallCount = 12
    num_attention_heads: Count = 12
    hidden_act: HiddenActivation = "gelu"
    layer_norm_eps: float = 1e-12
    type_vocab_size: SmallCount = 2
    position_embedding_type: Literal["absolute"] = "absolute"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_heads(self.hidden_size, self.num_attention_heads)


class LayerNames(NamedTuple):
    """What a checkpoint calls the parts of a layer. The defaults are BERT's."""

    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


class Embeddings:
    """The normalized sum of the embeddings of each token, its position and any token type.

    With a `pad_token_id`, positions are RoBERTa's: they count from that id plus 1, and a padding
    token, even within a text, has the position of that id and is not counted.
    """

    def __init__(
        self, config: Config, scope: ParamScope, pad_token_id: int | None, *, has_token_types: bool
    ) -> None:
        self.ops = scope.ops
        self.pad_token_id = pad_token_id
        self.first_position = 0 if pad_token_id is None else pad_token_id + 1
        size = config.hidden_size
        self.words = declare_table(scope / "word_embeddings", config.vocab_size, size)
        self.positions = declare_table(
            scope / "position_embeddings", config.max_position_embeddings, size
        )
        self.token_types = None
        if has_token_types:
            types_scope = scope / "token_type_embeddings"
            self.token_types = declare_table(types_scope, config.type_vocab_size, size)
        self.norm = LayerNorm(scope / "LayerNorm", size, config.layer_norm_eps)

    def __call__(self, batch: EncoderBatch) -> Tensor:
        ops = self.ops
        x = ops.embed(self.words.value, batch.input_ids)
        if self.token_types:
            x = ops.add(x, ops.embed(self.token_types.value, batch.token_type_ids))
        return self.norm(ops.add(x, ops.embed(self.positions.value, self._position_ids(batch))))

    def _position_ids(self, batch: EncoderBatch) -> Tensor:
        if self.pad_token_id is None:
            return batch.positions
        positions = batch.positions + self.first_position
        # An accelerator would have to wait for this answer.
        if self.ops.device.is_host and self.pad_token_id not in batch.input_ids.numpy():
            return positions
        is_pad = batch.input_ids == self.pad_token_id
        pads_before = is_pad.cumsum(0, dtype=torch.int32) - is_pad.int()
        first_rows = torch.arange(len(positions), device=positions.device) - batch.positions
        counted = positions - (pads_before - pads_before[first_rows])
        return counted.masked_fill(is_pad, self.pad_token_id)


def build_layer(config: Config, scope: ParamScope, names: LayerNames) -> EncoderLayer:
    size, mlp_size = config.hidden_size, config.intermediate_size
    return EncoderLayer(
        num_heads=config.num_attention_heads,
        qkv=Linear(scope, dict.fromkeys(names.qkv, size), size, bias=True),
        output=Linear(scope, {names.output: size}, size, bias=True),
        attention_norm=LayerNorm(scope / names.attention_norm, size, config.layer_norm_eps),
        up=Linear(scope, {names.up: mlp_size}, size, bias=True),
        down=Linear(scope, {names.down: size}, mlp_size, bias=True),
        mlp_norm=LayerNorm(scope / names.mlp_norm, size, config.layer_norm_eps),
        activation=ACTIVATIONS[config.hidden_act],
    )


def build_layers(config: Config, scope: ParamScope, names: LayerNames) -> list[EncoderLayer]:
    return [build_layer(config, scope / index, names) for index in range(config.num_hidden_layers)]


def assemble(
    config: Config,
    root: ParamScope,
    layers: list[EncoderLayer],
    *,
    pad_token_id: int | None = None,
    has_token_types: bool = True,
) -> Encoder:
    """Put BERT's kind of embeddings before these layers."""
    embeddings = Embeddings(
        config, root / "embeddings", pad_token_id, has_token_types=has_token_types
    )
    return Encoder(
        config,
        root,
        embeddings,
        layers,
        max_model_len=config.max_position_embeddings - embeddings.first_position,
        num_token_types=config.type_vocab_size if has_token_types else 1,
    )


def build(config: Config, root: ParamScope) -> Encoder:
    return assemble(config, root, build_layers(config, root / "encoder.layer", LayerNames()))


def build_classifier(config: Config, root: ParamScope, num_labels: int, per_token: bool) -> Head:
    size = config.hidden_size
    pooler = [] if per_token else [Dense(root / "pooler.dense", size, size, "tanh")]
    return Head([*pooler, Dense(root / "classifier", size, num_labels)], "cls")
