"""DeepSeek-V3 and R1: latent attention, and experts routed by sigmoid within groups."""

from stoker.models.config import Count, Few
from stoker.models.decoder import Block, Decoder
from stoker.models.latent import LatentAttention, LatentConfig
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1


class Config(LatentConfig, kw_only=True):
    max_position_embeddings: Count = 4096
    n_group: Few = 8
    topk_group: Few = 4


def build(config: Config, root: Scope) -> Decoder:
    def layer(scope: Scope, index: int) -> Block:
        attention = LatentAttention(config, scope / "self_attn")
        return Block(config, scope, attention, config.mlp(scope / "mlp", index))

    root.blueprint.weight_map.ignore(config.prediction_layer)
    return Decoder(config, root, layer)
