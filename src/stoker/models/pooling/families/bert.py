"""BERT: learned positions and token types, and a LayerNorm after each residual sum."""

from typing import Literal, NamedTuple

from stoker.models.config import Count, EvenSize, SmallCount
from stoker.models.layers.layernorm import LayerNorm
from stoker.models.layers.linear import Linear
from stoker.models.pooling.embeddings import PositionEmbeddings, WordEmbeddings
from stoker.models.pooling.encoder import (
    ACTIVATIONS,
    Encoder,
    EncoderConfig,
    EncoderLayer,
    HiddenActivation,
    check_heads,
)
from stoker.models.pooling.layers import Dense, Head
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
    scope, size = root / "embeddings", config.hidden_size
    num_token_types = config.type_vocab_size if has_token_types else 0
    words = WordEmbeddings(scope / "word_embeddings", config.vocab_size, size)
    positions = PositionEmbeddings(
        scope, config.max_position_embeddings, num_token_types, size, pad_token_id
    )
    norm = LayerNorm(scope / "LayerNorm", size, config.layer_norm_eps)
    add = root.ops.add
    return Encoder(
        config,
        root,
        lambda batch: norm(add(words(batch), positions(batch))),
        layers,
        max_model_len=positions.max_len,
        num_token_types=max(num_token_types, 1),
    )


def build(config: Config, root: ParamScope) -> Encoder:
    return assemble(config, root, build_layers(config, root / "encoder.layer", LayerNames()))


def build_classifier(config: Config, root: ParamScope, num_labels: int, per_token: bool) -> Head:
    size = config.hidden_size
    pooler = [] if per_token else [Dense(root / "pooler.dense", size, size, "tanh")]
    return Head([*pooler, Dense(root / "classifier", size, num_labels)], "cls")
