"""GLM-5: latent attention over the keys that an indexer chooses, and experts."""

import re
from typing import Literal

from stoker.models.config import Count, Few, listed, overruled
from stoker.models.decoder import Block, Decoder
from stoker.models.latent import Choose, Indexer, LatentAttention, SparseConfig, last_chosen
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 2


class Config(SparseConfig, kw_only=True):
    max_position_embeddings: Count = 202752
    rms_norm_eps: float = 1e-5
    num_experts: Few | None = None  # An older name for n_routed_experts.
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    # Three spellings of which layers reuse the last indexer's choice.
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: str | list[Literal["full", "shared"]] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2
    use_index_cache: bool = False  # Some builds of vLLM need it beside those.

    def __post_init__(self) -> None:
        self.n_routed_experts = self.num_experts or self.n_routed_experts
        super().__post_init__()
        if not self.has_indexer(0):
            raise ValueError(
                "indexer_types or index_topk_* gives the first layer no indexer to share"
            )

    def unused_keys(self) -> dict[str, str]:
        rule = "index_topk_freq", "index_skip_topk_offset"
        unused = super().unused_keys()
        if all(map(self.has_indexer, range(self.num_hidden_layers))):
            unused["use_index_cache"] = "index_topk_freq leaves every layer its own indexer"
        return (
            unused
            | overruled("mlp_layer_types", self.mlp_layer_types, "first_k_dense_replace")
            | overruled("index_topk_pattern", self.index_topk_pattern, *rule)
            | overruled("indexer_types", self.indexer_types, "index_topk_pattern", *rule)
        )

    def is_dense(self, layer: int) -> bool:
        by_rule = "dense" if super().is_dense(layer) else "sparse"
        return listed(self.mlp_layer_types, layer, by_rule) == "dense"

    def has_indexer(self, layer: int) -> bool:
        skipped = max(layer - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1)
        kinds = list(self.indexer_types or self.index_topk_pattern or ())
        return listed(kinds, layer, "shared" if skipped else "full") in ("full", "F")


def build(config: Config, root: Scope) -> Decoder:
    def layer(scope: Scope, index: int) -> Block:
        choose: Choose = last_chosen
        indexer = scope / "self_attn" / "indexer"
        if config.has_indexer(index):
            choose = Indexer(config, indexer)
        else:  # An override may share the indexers of a checkpoint that has one in every layer.
            root.blueprint.weight_map.ignore(re.escape(indexer.prefix) + ".*")
        attention = LatentAttention(config, scope / "self_attn", choose)
        return Block(config, scope, attention, config.mlp(scope / "mlp", index))

    root.blueprint.weight_map.ignore(config.prediction_layer)
    return Decoder(config, root, layer)
