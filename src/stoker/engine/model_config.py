"""The attributes of vLLM's `ModelConfig` that programs read."""

from dataclasses import dataclass

from stoker.errors import ExplainsMissingAttributes


@dataclass(frozen=True)
class ModelConfig(ExplainsMissingAttributes):
    """What is known of a model before it is loaded."""

    model: str
    tokenizer: str


@dataclass(frozen=True)
class LoadedModelConfig(ModelConfig):
    """The `model_config` of a running engine."""

    max_model_len: int
    vocab_size: int

    @property
    def max_seq_len_to_capture(self) -> int:
        """What lighteval reads as the context length."""
        return self.max_model_len

    def get_vocab_size(self) -> int:
        return self.vocab_size
