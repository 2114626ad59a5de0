"""What a weight holder reports about the model, for the supervisor and the API servers."""

from msgspec import Struct, field

from stoker.config import CacheDtype, Dtype, PoolingTask
from stoker.ipc.lora_messages import LoraSupport
from stoker.logs import format_bytes


class ImageSupport(Struct, frozen=True):
    """How a model on the Transformers backend takes images."""

    marker: str  # What the chat template writes for an image.
    token_text: str  # The placeholder token, which embeddings replace.
    token_id: int
    option_names: list[str]  # Those that mm_processor_kwargs may have.
    takes_one_image: bool  # If so, an image would give another result beside a second one.
    # The largest image for which memory is planned: its tokens, and the elements of its arrays.
    max_item_tokens: int
    max_item_values: int


class PoolingInfo(Struct, frozen=True, kw_only=True):
    """What a pooling model can compute, and the defaults that its checkpoint and flags give."""

    tasks: tuple[PoolingTask, ...]  # The first is the one that the model was trained for.
    output_size: int  # Of the first task: an embedding's dimensions, or the number of labels.
    is_encoder: bool  # If so, it has no KV cache, and an input is computed in one step.
    use_activation: bool = True
    dimensions: int | None = None
    # The dimensions that a request may ask for. Empty allows any, and None allows no cut.
    matryoshka_dimensions: tuple[int, ...] | None = None
    labels: tuple[str, ...] = ()
    num_token_types: int = 1
    prompts: dict[str, str] = {}  # sentence-transformers' prefixes, by name.
    default_prompt_name: str | None = None
    include_prompt: bool = True  # Whether a prompt's tokens are pooled.
    do_lower_case: bool = False
    # Whether sentence-transformers puts every text, or pair of texts, through the chat template.
    uses_chat_template: bool = False
    # Whether a query and a document with no template become one text, with no separator token.
    concatenates_pairs: bool = False


class ModelInfo(Struct, frozen=True):
    """The limits of the loaded model, against which an API server checks requests."""

    max_model_len: int
    input_vocab_size: int  # Rows of the embedding table.
    output_vocab_size: int  # Width of the logits.
    # On the Transformers backend, a model with a vision tower has one of these two.
    images: ImageSupport | None = None
    text_only_reason: str = ""
    # For the start-up log: which code computes the model, and whether it is batch invariant.
    implementation: str = ""
    pooling: PoolingInfo | None = None  # None for a model that generates.
    lora: LoraSupport | None = None  # None without --enable-lora.
    dtype: Dtype = "bfloat16"
    quantization: str | None = None


class KVCacheGroupPlan(Struct, frozen=True, kw_only=True):
    """The size of one KV cache group, which serves all layers with the same kind of cache.

    In a recurrent group, a block holds one state. The encoded names are keys of incident files.
    """

    sliding_window: int = field(
        default=0, name="window"
    )  # 0 means that a sequence keeps all its blocks.
    # Whether the window starts at a multiple of its size, and so does not slide.
    is_chunked: bool = field(default=False, name="chunked")
    is_recurrent: bool = field(default=False, name="recurrent")
    block_bytes: int = field(name="unit_bytes")
    num_blocks: int = field(name="units")
    # The fewest blocks with which a request of max_model_len tokens can run.
    blocks_per_request: int = field(name="request_units")


class MemoryPlan(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one rank divides its memory among weights, KV cache, activations and the runtime.

    The encoded names are keys of incident files.
    """

    device: str
    dtype: Dtype
    quantization: str | None
    cache_dtype: CacheDtype
    num_parameters: int = field(name="parameters")
    memory_bytes: int = field(name="memory")
    weight_bytes: int = field(name="weights")
    lora_bytes: int = field(default=0, name="lora")  # Of the slots.
    activation_bytes: int = field(name="activations")
    runtime_bytes: int = field(name="runtime")
    block_size: int
    kv_cache_groups: list[KVCacheGroupPlan] = field(name="pools")
    max_model_len: int = field(name="max_len")
    max_num_batched_tokens: int = field(name="step_tokens")

    @property
    def kv_cache_bytes(self) -> int:
        return sum(group.num_blocks * group.block_bytes for group in self.kv_cache_groups)

    @property
    def num_blocks(self) -> int:
        """The number of blocks in the first KV cache group. An encoder has none."""
        return self.kv_cache_groups[0].num_blocks if self.kv_cache_groups else 0

    @property
    def bytes_per_token(self) -> int:
        """The KV cache that each further token of a long request takes."""
        first = next(iter(self.kv_cache_groups), None)
        if not first or first.sliding_window or first.is_recurrent:
            return 0
        return first.block_bytes // self.block_size

    @property
    def fixed_bytes_per_request(self) -> int:
        """The cache that a long request needs at any length: sliding windows and states."""
        bounded = [
            group for group in self.kv_cache_groups if group.sliding_window or group.is_recurrent
        ]
        return sum(group.blocks_per_request * group.block_bytes for group in bounded)

    @property
    def max_concurrency(self) -> int:
        """How many requests of max_model_len tokens fit in the KV cache, or an encoder's step."""
        if not self.kv_cache_groups:
            return self.max_num_batched_tokens // self.max_model_len
        return min(group.num_blocks // group.blocks_per_request for group in self.kv_cache_groups)

    @property
    def kv_cache_tokens(self) -> int:
        if self.bytes_per_token or not self.kv_cache_groups:
            return self.num_blocks * self.block_size
        return self.max_concurrency * self.max_model_len

    @property
    def used_bytes(self) -> int:
        model_bytes = self.weight_bytes + self.lora_bytes + self.kv_cache_bytes
        return model_bytes + self.activation_bytes + self.runtime_bytes

    @property
    def summary(self) -> str:
        """One line for the start-up log."""
        cache = f"KV cache {format_bytes(self.kv_cache_bytes)} for {self.kv_cache_tokens:,} tokens"
        lora = f"LoRA slots {format_bytes(self.lora_bytes)}, " if self.lora_bytes else ""
        return (
            f"{self.quantization or self.dtype}, {self.device}; weights "
            f"{format_bytes(self.weight_bytes)}, {lora}"
            f"{cache if self.kv_cache_groups else 'no KV cache'}, "
            f"context {self.max_model_len:,}"
        )
