"""RoBERTa: BERT with positions that follow the padding token's id, and another classifier."""

from stoker.models.config import Count, SmallCountOrZero
from stoker.models.pooling.encoder import Encoder
from stoker.models.pooling.families import bert
from stoker.models.pooling.layers import Dense, Head
from stoker.weights.spec import ParamScope

PREFIX = "roberta"
HEADS = r"(lm_head|pooler|classifier|qa_outputs)\..*"


class Config(bert.Config, kw_only=True):
    """The keys and defaults of transformers' `RobertaConfig`."""

    vocab_size: Count = 50265
    pad_token_id: SmallCountOrZero = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_position_embeddings <= self.pad_token_id + 1:
            raise ValueError("max_position_embeddings leaves no position after pad_token_id")


def build(config: Config, root: ParamScope) -> Encoder:
    layers = bert.build_layers(config, root / "encoder.layer", bert.LayerNames())
    return bert.assemble(config, root, layers, pad_token_id=config.pad_token_id)


def build_classifier(
    config: bert.Config, root: ParamScope, num_labels: int, per_token: bool
) -> Head:
    if per_token:
        return bert.build_classifier(config, root, num_labels, per_token)
    size, scope = config.hidden_size, root / "classifier"
    dense = Dense(scope / "dense", size, size, "tanh")
    return Head([dense, Dense(scope / "out_proj", size, num_labels)], "cls")
