"""DistilBERT: BERT without token types, under other names."""

from stoker.models.config import Count, EvenSize, SmallCount
from stoker.models.pooling.encoder import Encoder, EncoderConfig, HiddenActivation, check_heads
from stoker.models.pooling.families import bert
from stoker.models.pooling.layers import Dense, Head
from stoker.weights.spec import ParamScope

PREFIX = "distilbert"
HEADS = r"(vocab_(transform|layer_norm|projector)|(pre_)?classifier|qa_outputs)\..*"

_NAMES = bert.LayerNames(
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
)


class Config(EncoderConfig, kw_only=True):
    """The keys and defaults of transformers' `DistilBertConfig`."""

    vocab_size: Count = 30522
    dim: EvenSize = 768
    hidden_dim: EvenSize = 3072
    n_layers: SmallCount = 6
    n_heads: Count = 12
    activation: HiddenActivation = "gelu"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_heads(self.dim, self.n_heads)


def build(config: Config, root: ParamScope) -> Encoder:
    as_bert = bert.Config(
        vocab_size=config.vocab_size,
        max_position_embeddings=config.max_position_embeddings,
        hidden_size=config.dim,
        intermediate_size=config.hidden_dim,
        num_hidden_layers=config.n_layers,
        num_attention_heads=config.n_heads,
        hidden_act=config.activation,
    )
    layers = bert.build_layers(as_bert, root / "transformer.layer", _NAMES)
    return bert.assemble(as_bert, root, layers, has_token_types=False)


def build_classifier(config: Config, root: ParamScope, num_labels: int, per_token: bool) -> Head:
    size = config.dim
    hidden = [] if per_token else [Dense(root / "pre_classifier", size, size, "relu")]
    return Head([*hidden, Dense(root / "classifier", size, num_labels)], "cls")
