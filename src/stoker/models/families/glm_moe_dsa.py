"""GLM-5: MLA with DeepSeek Sparse Attention, and MoE with sigmoid routing."""

import re
from typing import Literal

from stoker.models.config import Count, keys_shadowed_by, layer_type_at
from stoker.models.decoder import Decoder, DecoderLayer
from stoker.models.layers.mla import (
    Indexer,
    MLAAttention,
    SparseMLAConfig,
    TopkSelector,
    reuse_topk,
)
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 2


class Config(SparseMLAConfig, kw_only=True):
    """The keys and defaults of transformers' `GlmMoeDsaConfig`."""

    max_position_embeddings: Count = 202752
    rms_norm_eps: float = 1e-5
    # Three ways to say which layers reuse the previous indexer's top-k indices.
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: str | list[Literal["full", "shared"]] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2
    use_index_cache: bool = False  # Some builds of vLLM need it as well.
    indexer_rope_interleave: Literal[True] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.has_indexer(0):
            raise ValueError(
                "indexer_types or index_topk_* gives the first layer no indexer to share"
            )

    def unused_keys(self) -> dict[str, str]:
        rule_keys = "index_topk_freq", "index_skip_topk_offset"
        unused = super().unused_keys()
        if all(map(self.has_indexer, range(self.num_hidden_layers))):
            unused["use_index_cache"] = "index_topk_freq leaves every layer its own indexer"
        return (
            unused
            | keys_shadowed_by("index_topk_pattern", self.index_topk_pattern, *rule_keys)
            | keys_shadowed_by(
                "indexer_types", self.indexer_types, "index_topk_pattern", *rule_keys
            )
        )

    @property
    def latent_norm_eps(self) -> float:
        return self.rms_norm_eps  # As in vLLM. transformers uses DeepSeek's fixed value.

    def has_indexer(self, layer_index: int) -> bool:
        """Whether a layer runs its own indexer, and does not reuse the previous one's result."""
        position = max(layer_index - self.index_skip_topk_offset + 1, 0)
        default_type = "shared" if position % max(self.index_topk_freq, 1) else "full"
        indexer_types = list(self.indexer_types or self.index_topk_pattern or ())
        return layer_type_at(indexer_types, layer_index, default_type) in ("full", "F")


def build(config: Config, root: ParamScope) -> Decoder:
    def build_layer(scope: ParamScope, index: int) -> DecoderLayer:
        select_topk: TopkSelector = reuse_topk
        indexer_scope = scope / "self_attn" / "indexer"
        if config.has_indexer(index):
            select_topk = Indexer(config, indexer_scope)
        else:  # An override may share the indexers of a checkpoint that has one in every layer.
            root.spec.weight_map.ignore(re.escape(indexer_scope.prefix) + ".*")
        attention = MLAAttention(config, scope / "self_attn", select_topk)
        layer = DecoderLayer(config, scope, attention, config.build_mlp(scope / "mlp", index))
        layer.needs_previous_layer = select_topk is reuse_topk
        return layer

    root.spec.weight_map.ignore(config.mtp_pattern)
    return Decoder(config, root, build_layer)
