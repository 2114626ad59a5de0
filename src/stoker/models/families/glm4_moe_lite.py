"""GLM-4.7-Flash: DeepSeek-V3's layers, with defaults of its own."""

from stoker.models.config import Count
from stoker.models.decoder import Decoder
from stoker.models.families import deepseek_v3
from stoker.models.layers.mla import LayerListMLAConfig
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1


class Config(LayerListMLAConfig, kw_only=True):
    """The keys and defaults of transformers' `Glm4MoeLiteConfig`."""

    max_position_embeddings: Count = 202752
    rms_norm_eps: float = 1e-5
    routed_scaling_factor: float = 1.8

    def __post_init__(self) -> None:
        self.qk_rope_head_dim = self.head_dim or self.qk_rope_head_dim  # transformers' alias.
        self.first_k_dense_replace = 1
        super().__post_init__()

    def unused_keys(self) -> dict[str, str]:
        reason = "only the first layer is dense, unless mlp_layer_types says otherwise"
        return super().unused_keys() | {"first_k_dense_replace": reason}


def build(config: Config, root: ParamScope) -> Decoder:
    return deepseek_v3.build(config, root)
