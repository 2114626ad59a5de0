"""Qwen3-VL with MoE. Its published checkpoints store the stacked experts transposed."""

from typing import Literal

from stoker.models.config import BaseConfig, Count, EvenSize, SmallCount, SmallCountOrZero
from stoker.models.decoder import Decoder
from stoker.models.families import qwen3_vl
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1


class TextConfig(qwen3_vl.BaseTextConfig, kw_only=True):
    """The keys and defaults of transformers' `Qwen3VLMoeTextConfig`."""

    num_key_value_heads: Count | None = 16
    num_experts: SmallCountOrZero = 60
    num_local_experts: SmallCountOrZero | None = None  # transformers 5's name for num_experts.
    num_experts_per_tok: SmallCount = 4
    moe_intermediate_size: EvenSize = 1408
    # False is refused, since transformers ignores the key and vLLM obeys it.
    norm_topk_prob: Literal[True] = True

    def __post_init__(self) -> None:
        if self.num_local_experts is not None:
            self.num_experts = self.num_local_experts
        super().__post_init__()


class Config(BaseConfig, kw_only=True):
    """The keys and defaults of transformers' `Qwen3VLMoeConfig`."""

    text_config: TextConfig
    vision_config: qwen3_vl.VisionConfig | None = None
    tie_word_embeddings: bool = False


def build(config: Config, root: ParamScope) -> Decoder:
    config.text_config.tie_word_embeddings |= config.tie_word_embeddings
    return qwen3_vl.build_model(config.text_config, config.vision_config, root)
