"""The server's configuration: one frozen value that every process receives.

Fields have vLLM's names wherever it has the same setting. `stoker.args` builds the value.
"""

from typing import Any, Literal

from msgspec import Struct, structs

Dtype = Literal["bfloat16", "float16", "float32"]
CacheDtype = Literal[Dtype, "fp8"]
WeightFormat = Literal[Dtype, "int8", "int4"]
Quantization = Literal["w8a8", "w4a8"]  # Applied as the weights load.
StoredQuantization = Literal["ascend", "awq", "compressed-tensors", "fp8", "gptq"]
ToolFormat = Literal[
    "deepseek_v3",
    "deepseek_v31",
    "glm4",
    "glm45",
    "hermes",
    "llama3_json",
    "mistral",
    "pythonic",
    "qwen3_coder",
]
ReasoningFormat = Literal["deepseek_r1", "deepseek_v3", "glm45", "qwen3"]
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]

DTYPE_BYTES: dict[Dtype, int] = {"bfloat16": 2, "float16": 2, "float32": 4}
CACHE_BYTES: dict[CacheDtype, int] = {"bfloat16": 2, "float16": 2, "float32": 4, "fp8": 1}
# The attention kernel takes keys in pages of this many tokens; a block is whole pages.
PAGE_TOKENS = 16


class Secret(Struct, frozen=True):
    """A string whose repr hides it, so that it stays out of logs and tracebacks."""

    value: str

    def __repr__(self) -> str:
        return "<secret>"


class HubConfig(Struct, frozen=True, kw_only=True):
    """How to reach the Hugging Face Hub and its local cache."""

    download_dir: str | None = None
    token: Secret | None = None


class ModelConfig(Struct, frozen=True, kw_only=True):
    """Which model and tokenizer to load, and in what precision."""

    name: str  # A Hugging Face model id or a directory.
    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    # Auto follows tokenizer.json. hf tokenizes as transformers does, where the two differ.
    tokenizer_mode: Literal["auto", "hf"] = "auto"
    skip_tokenizer: bool = False
    hub: HubConfig = HubConfig()
    hf_overrides: dict[str, Any] = {}
    dtype: Dtype | None = None  # None: the checkpoint's.
    quantization: Quantization | StoredQuantization | None = None
    dummy_weights: bool = False
    max_len: int | Literal["auto"] | None = None  # None: the model's. Auto: the longest that fits.
    allow_long_max_len: bool = False


class CacheConfig(Struct, frozen=True, kw_only=True):
    """The KV cache. The first three fields each size it; the first that is set wins."""

    blocks: int | None = None
    size_bytes: int | None = None
    memory_utilization: float | None = None
    dtype: CacheDtype | None = None  # None: the model's.
    block_size: int = PAGE_TOKENS
    prefix_caching: bool = True


class StoreConfig(Struct, frozen=True, kw_only=True):
    """The KV store, which keeps offloaded KV blocks in host memory and on disk."""

    memory: int = 0
    directories: tuple[str, ...] = ()  # Absolute.
    capacity: int | None = None  # Of all directories together. None: no limit.
    # O_DIRECT. None: for writes only, so that blocks that are never read fill no page cache.
    direct: bool | None = None
    loads: bool = True  # Whether blocks are loaded from the store.
    saves: bool = True  # Whether blocks are saved to it.
    # A UCM config file that timed out at start-up, and will give the other fields once it is read.
    unread: str | None = None


class SchedulerConfig(Struct, frozen=True, kw_only=True):
    """The limits on one step, and the order in which requests are scheduled."""

    max_batched_tokens: int | None = None
    max_seqs: int = 128
    chunked_prefill: bool = True
    long_prefill_threshold: int = 0  # 0: no cap.
    policy: Literal["fcfs", "priority"] = "fcfs"
    overlap: bool | None = None  # None: on for accelerators.


class SpeculationConfig(Struct, frozen=True, kw_only=True):
    """Speculative decoding, with a draft model or by n-gram lookup."""

    tokens: int  # The most draft tokens per sequence and step.
    model: str | None = None  # None: n-gram lookup in the sequence itself.
    revision: str | None = None
    lookup_min: int = 5
    lookup_max: int = 5


class DeviceConfig(Struct, frozen=True, kw_only=True):
    """The device to run on, and the kernels and CPU threads to use."""

    kind: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    invariant: bool = False  # The CPU kernels are always batch invariant.
    kernels: str | None = None  # None: the best that this machine can run.
    threads: int | None = None  # None: one per usable physical core.
    cores: tuple[int, ...] | None = None
    reserved_cores: int = 0
    eager: bool = False
    memory: int | None = None  # For `stoker check`: plan for a device of this size.


class ParallelConfig(Struct, frozen=True, kw_only=True):
    """Tensor, pipeline, data and expert parallelism, and the number of API servers.

    Global ranks are ordered by DP rank, then PP rank, then TP rank.
    """

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    experts: bool = False
    fronts: int = 1
    backend: Literal["mp", "uni", "ray"] = "mp"

    @property
    def lockstep(self) -> bool:
        """Whether experts span DP replicas, which then step together and fail together."""
        return self.experts and self.data > 1

    @property
    def replica_ranks(self) -> int:
        """The number of ranks in one DP replica: TP times PP."""
        return self.tensor * self.pipeline

    @property
    def ranks(self) -> int:
        """The number of ranks in all replicas."""
        return self.replica_ranks * self.data


class Place(Struct, frozen=True):
    """One global rank, and its position in each parallel group."""

    layout: ParallelConfig = ParallelConfig()
    rank: int = 0

    @property
    def replica(self) -> int:
        return self.rank // self.layout.replica_ranks

    @property
    def stage(self) -> int:
        return self.rank // self.layout.tensor % self.layout.pipeline

    @property
    def shard(self) -> int:
        return self.rank % self.layout.tensor

    @property
    def leads(self) -> bool:
        """Whether it is its replica's driver: the first rank, which schedules and samples."""
        return self.rank % self.layout.replica_ranks == 0

    @property
    def team(self) -> range:
        """The global ranks of its tensor-parallel group."""
        return range(self.rank - self.shard, self.rank - self.shard + self.layout.tensor)

    @property
    def leaders(self) -> range:
        """The global rank of each replica's driver."""
        return range(0, self.layout.ranks, self.layout.replica_ranks)

    def along(self, offset: int) -> int:
        """The global rank with the same TP rank, `offset` pipeline stages on, wrapping around."""
        target_stage = (self.stage + offset) % self.layout.pipeline
        return self.rank + (target_stage - self.stage) * self.layout.tensor


class SamplingConfig(Struct, frozen=True, kw_only=True):
    """Server-wide sampling defaults, and what logprobs report."""

    seed: int | None = None  # Generates the seeds of requests that give none.
    generation_config: str = "auto"  # "auto", "vllm" (neutral defaults) or a directory.
    generation_overrides: dict[str, Any] = {}
    logprobs_mode: LogprobsMode = "raw_logprobs"


class Limits(Struct, frozen=True, kw_only=True):
    """The limits on one request, and on the queue of all requests."""

    logprobs: int = 20  # -1: the whole vocabulary.
    stop_strings: int = 64
    prompts: int = 1024
    choices: int = 1024  # Prompts times n.
    bad_words: int = 128
    queued_requests: int = 2048  # Running or waiting, each choice counted.
    queued_tokens: int = 2_000_000  # Prompt tokens of requests with no output yet.


_CHAT_ENCODED_NAMES = {
    "chat_template": "template",
    "chat_template_content_format": "content_format",
    "default_chat_template_kwargs": "template_kwargs",
    "trust_request_chat_template": "trust_request_template",
    "exclude_tools_when_tool_choice_none": "exclude_unused_tools",
    "tool_call_parser": "tool_format",
    "reasoning_parser": "reasoning_format",
}


class ChatConfig(Struct, frozen=True, kw_only=True, rename=_CHAT_ENCODED_NAMES):
    """How conversations are rendered, and how tool calls and reasoning are parsed.

    Its encoding is hashed into `system_fingerprint` and the ids of batch results, so its encoded
    names and the order of its fields must not change.
    """

    template: str | None = None  # Jinja source, not a path.
    content_format: Literal["auto", "string", "openai"] = "auto"
    template_kwargs: dict[str, Any] = {}
    trust_request_template: bool = False
    response_role: str = "assistant"
    exclude_unused_tools: bool = False
    tool_format: ToolFormat | None = None  # None: chosen from the template.
    reasoning_format: ReasoningFormat | None = None


class GrammarConfig(Struct, frozen=True, kw_only=True):
    """Defaults for structured outputs. Its encoding is hashed, as ChatConfig's is."""

    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    enable_in_reasoning: bool = False


class MediaConfig(Struct, frozen=True, kw_only=True):
    """Limits on image inputs, where they may be fetched from, and how they are processed."""

    images: int = 32
    text_only: bool = False
    processor_kwargs: dict[str, Any] = {}
    trust_request_kwargs: bool = True
    domains: tuple[str, ...] = ()  # Empty: any public one.
    local_path: str | None = None
    cache_gib: float = 0.25

    @property
    def enabled(self) -> bool:
        return self.images > 0 and not self.text_only


class TlsConfig(Struct, frozen=True, kw_only=True):
    """The certificates for HTTPS."""

    certfile: str
    keyfile: str | None = None
    ca_certs: str | None = None
    cert_reqs: int = 0


class CorsConfig(Struct, frozen=True, kw_only=True):
    """Which cross-origin requests a browser may make."""

    origins: tuple[str, ...] = ()
    methods: tuple[str, ...] = ("*",)
    headers: tuple[str, ...] = ("*",)
    credentials: bool = False


class HttpConfig(Struct, frozen=True, kw_only=True):
    """The API server's listener, authentication and response options."""

    host: str = "127.0.0.1"
    port: int = 8000  # 0: any free port.
    uds: str | None = None
    root_path: str = ""
    api_keys: tuple[Secret, ...] = ()
    tls: TlsConfig | None = None
    cors: CorsConfig = CorsConfig()
    keep_alive_seconds: int = 5
    heartbeat_seconds: float = 15  # 0: no keep-alive comments.
    shutdown_seconds: float = 25
    served_names: tuple[str, ...] = ()  # Empty: the model's name.
    check_model_name: bool = True
    prompt_tokens_details: bool = False
    force_include_usage: bool = False
    tokens_as_ids: bool = False
    request_id_headers: bool = False
    tokenizer_info: bool = True
    stream_interval: int = 1
    store_responses: bool = True


class LogConfig(Struct, frozen=True, kw_only=True):
    """What is logged, at which level and in which format."""

    level: str = "INFO"
    format: Literal["text", "json"] = "text"
    http_level: str = "INFO"
    access: bool = True
    access_skips: tuple[str, ...] = ("/health", "/ping", "/ready", "/metrics", "/load", "/status")
    stats: bool = True
    requests: bool = False
    outputs: bool = False
    max_text: int | None = None


class Config(Struct, frozen=True, kw_only=True):
    """The whole configuration, like vLLM's VllmConfig."""

    model: ModelConfig
    cache: CacheConfig = CacheConfig()
    store: StoreConfig | None = None
    scheduler: SchedulerConfig = SchedulerConfig()
    speculation: SpeculationConfig | None = None
    device: DeviceConfig = DeviceConfig()
    parallel: ParallelConfig = ParallelConfig()
    sampling: SamplingConfig = SamplingConfig()
    limits: Limits = Limits()
    chat: ChatConfig = ChatConfig()
    grammar: GrammarConfig = GrammarConfig()
    media: MediaConfig = MediaConfig()
    http: HttpConfig = HttpConfig()
    log: LogConfig = LogConfig()
    stall_seconds: float = 30

    @property
    def models(self) -> list[ModelConfig]:
        """The served model, and then the draft model if there is one."""
        if not (self.speculation and self.speculation.model):
            return [self.model]
        draft = structs.replace(
            self.model,
            name=self.speculation.model,
            revision=self.speculation.revision,
            hf_overrides={},
            skip_tokenizer=True,
        )
        return [self.model, draft]

    @property
    def served_names(self) -> tuple[str, ...]:
        return self.http.served_names or (self.model.name,)
