"""The server's configuration: one frozen value that every process receives.

Fields have vLLM's names wherever it has the same setting. `stoker.args` builds the value.
"""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, structs

Dtype = Literal["bfloat16", "float16", "float32"]
CacheDtype = Literal[Dtype, "fp8"]
WeightFormat = Literal[Dtype, "int8", "int4"]
OnlineQuantization = Literal["w8a8", "w4a8", "fp8"]  # Applied as the weights load.
CheckpointQuantization = Literal[
    "ascend", "awq", "compressed-tensors", "fp8", "gptq", "modelopt_mixed", "mxfp4", "nvfp4"
]
ModelImpl = Literal["auto", "vllm", "transformers"]
PoolingTask = Literal["embed", "classify", "token_embed", "token_classify"]
ToolParserName = Literal[
    "deepseek_v3",
    "deepseek_v31",
    "deepseek_v32",
    "deepseek_v4",
    "gemma4",
    "glm4",
    "glm45",
    "granite",
    "hermes",
    "internlm",
    "kimi_k2",
    "lfm2",
    "llama3_json",
    "llama4_pythonic",
    "minimax_m2",
    "mistral",
    "olmo3",
    "openai",
    "phi4_mini_json",
    "pythonic",
    "qwen3_coder",
    "seed_oss",
]
ReasoningParserName = Literal[
    "deepseek_r1",
    "deepseek_v3",
    "deepseek_v4",
    "gemma4",
    "glm45",
    "granite",
    "kimi_k2",
    "minimax_m2",
    "minimax_m2_append_think",
    "mistral",
    "nemotron_v3",
    "olmo3",
    "openai_gptoss",
    "qwen3",
    "seed_oss",
]
TEMPLATE_PARSER = "template"  # Names the parser that is derived from the chat template.
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
OtlpProtocol = Literal["grpc", "http/protobuf"]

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


class PoolerConfig(Struct, frozen=True, kw_only=True):
    """--pooler-config, which overrides what the checkpoint's files say. None leaves it to them."""

    task: PoolingTask | None = None  # For requests that name none.
    pooling_type: Literal["CLS", "LAST", "MEAN", "ALL"] | None = None  # ALL chooses a token task.
    seq_pooling_type: Literal["CLS", "LAST", "MEAN"] | None = None
    use_activation: bool | None = None  # Normalize an embedding, or turn logits into probabilities.
    normalize: bool | None = None  # As `use_activation`, but only for embeddings.
    activation: bool | None = None  # As `use_activation`, but only for scores.
    dimensions: Annotated[int, Meta(gt=0)] | None = None
    # A logit becomes `(logit - logit_mean) / logit_sigma` before its activation.
    logit_mean: float | None = None
    logit_sigma: Annotated[float, Meta(gt=0)] | None = None


class ModelConfig(Struct, frozen=True, kw_only=True):
    """Which model and tokenizer to load, and in what precision."""

    name: str  # A Hugging Face model id or a directory.
    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    # Auto follows tokenizer.json. hf tokenizes as transformers does, where the two differ.
    tokenizer_mode: Literal["auto", "hf"] = "auto"
    skip_tokenizer_init: bool = False
    hub: HubConfig = HubConfig()
    hf_overrides: dict[str, Any] = {}
    # Auto: a native family if there is one, or else the Transformers backend. vllm: only the first.
    model_impl: ModelImpl = "auto"
    runner: Literal["auto", "generate", "pooling"] = "auto"
    convert: Literal["auto", "none", "embed", "classify"] = "auto"
    pooler: PoolerConfig = PoolerConfig()
    dtype: Dtype | None = None  # None: the checkpoint's.
    quantization: OnlineQuantization | CheckpointQuantization | None = None
    dummy_weights: bool = False
    max_model_len: int | Literal["auto"] | None = (
        None  # None: the model's. Auto: the longest that fits.
    )
    allow_long_max_model_len: bool = False


class CacheConfig(Struct, frozen=True, kw_only=True):
    """The KV cache. The first three fields each size it; the first that is set wins."""

    num_gpu_blocks_override: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float | None = None
    cache_dtype: CacheDtype | None = None  # None: the model's.
    block_size: int = PAGE_TOKENS
    enable_prefix_caching: bool = True


class KVTransferConfig(Struct, frozen=True, kw_only=True):
    """KV transfer between prefill and decode servers, which goes through their KV stores."""

    sends: bool  # Whether it can be a prefill server, and so listens.
    receives: bool  # Whether it can be a decode server.
    offloads: bool  # Whether the KV store also serves requests that ask for no transfer.
    host: str = "127.0.0.1"
    port: int = 0  # 0: any free port.
    secret: Secret | None = None  # Shared by all the servers. None: it comes from the API keys.
    port_secret: Secret | None = None  # This server's own. `stoker serve` makes it at start-up.


class KVStoreConfig(Struct, frozen=True, kw_only=True):
    """The KV store, which keeps offloaded KV blocks in host memory and on disk."""

    memory_bytes: int = 0
    directories: tuple[str, ...] = ()  # Absolute.
    capacity_bytes: int | None = None  # Of all directories together. None: no limit.
    # O_DIRECT. None: for writes only, so that blocks that are never read fill no page cache.
    direct_io: bool | None = None
    is_kv_consumer: bool = True  # Whether blocks are loaded from the store.
    is_kv_producer: bool = True  # Whether blocks are saved to it.
    # A UCM config file that timed out at start-up, and will give the other fields once it is read.
    pending_ucm_file: str | None = None
    transfer: KVTransferConfig | None = None


class SchedulerConfig(Struct, frozen=True, kw_only=True):
    """The limits on one step, and the order in which requests are scheduled."""

    max_num_batched_tokens: int | None = None
    max_num_seqs: int = 128
    enable_chunked_prefill: bool = True
    long_prefill_token_threshold: int = 0  # 0: no cap.
    policy: Literal["fcfs", "priority"] = "fcfs"
    async_scheduling: bool | None = None  # None: on for accelerators.


class SpeculativeConfig(Struct, frozen=True, kw_only=True):
    """Speculative decoding, with a draft model or by n-gram lookup."""

    num_speculative_tokens: int  # The most draft tokens per sequence and step.
    model: str | None = None  # None: n-gram lookup in the sequence itself.
    revision: str | None = None
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 4
    is_default: bool = False  # No flag asked for it, so it applies only on a CPU.


DEFAULT_SPECULATION = SpeculativeConfig(num_speculative_tokens=11, is_default=True)


class LoraModule(Struct, frozen=True):
    """An adapter's name in the API, and where its files are."""

    name: str
    path: str  # A directory or a Hugging Face model id.
    base_model_name: str | None = None  # Its `parent` in /v1/models, if that is a served name.


class LoraConfig(Struct, frozen=True, kw_only=True):
    """LoRA adapters, and the slots in which a worker holds those that are in use."""

    max_loras: int = 8  # The slots, and so the most adapters in one step.
    max_lora_rank: int = 16
    lora_dtype: Dtype | None = None  # None: the model's.
    target_modules: tuple[str, ...] = ()  # The last parts of the names that get slots. Empty: all.
    modules: tuple[LoraModule, ...] = ()  # Loaded at start-up.
    allow_runtime_updates: bool = False  # Whether clients may load and unload adapters.


class DeviceConfig(Struct, frozen=True, kw_only=True):
    """The device to run on, and the kernels and CPU threads to use."""

    device_type: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    first_index: int = 0  # The accelerator of this machine's first rank.
    batch_invariant: bool = False  # The CPU kernels are always batch invariant.
    kernels: str | None = None  # None: the best that this machine can run.
    num_threads: int | None = None  # None: one per usable physical core.
    cores: tuple[int, ...] | None = None
    num_reserved_cores: int = 0
    enforce_eager: bool = False
    memory_bytes: int | None = None  # For `stoker check`: plan for a device of this size.


class ParallelConfig(Struct, frozen=True, kw_only=True):
    """Tensor, pipeline, data and expert parallelism, and the number of API servers.

    Global ranks are ordered by DP rank, then PP rank, then TP rank.
    """

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    enable_expert_parallel: bool = False
    api_server_count: int = 1
    distributed_executor_backend: Literal["mp", "uni", "ray", "external_launcher"] = "mp"

    @property
    def uses_dp_with_ep(self) -> bool:
        """Whether experts span DP replicas, which then step together and fail together."""
        return self.enable_expert_parallel and self.data_parallel_size > 1

    @property
    def world_size(self) -> int:
        """The number of ranks in one DP replica: TP times PP."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def world_size_across_dp(self) -> int:
        """The number of ranks in all replicas."""
        return self.world_size * self.data_parallel_size


class RankInfo(Struct, frozen=True):
    """One global rank, and its position in each parallel group."""

    parallel_config: ParallelConfig = ParallelConfig()
    rank: int = 0

    @property
    def dp_rank(self) -> int:
        return self.rank // self.parallel_config.world_size

    @property
    def pp_rank(self) -> int:
        return (
            self.rank
            // self.parallel_config.tensor_parallel_size
            % self.parallel_config.pipeline_parallel_size
        )

    @property
    def tp_rank(self) -> int:
        return self.rank % self.parallel_config.tensor_parallel_size

    @property
    def is_driver(self) -> bool:
        """Whether it is its replica's driver: the first rank, which schedules and samples."""
        return self.rank % self.parallel_config.world_size == 0

    @property
    def tp_group(self) -> range:
        """The global ranks of its tensor-parallel group."""
        return range(
            self.rank - self.tp_rank,
            self.rank - self.tp_rank + self.parallel_config.tensor_parallel_size,
        )

    @property
    def driver_ranks(self) -> range:
        """The global rank of each replica's driver."""
        return range(0, self.parallel_config.world_size_across_dp, self.parallel_config.world_size)

    def pp_neighbor(self, offset: int) -> int:
        """The global rank with the same TP rank, `offset` pipeline stages on, wrapping around."""
        target_stage = (self.pp_rank + offset) % self.parallel_config.pipeline_parallel_size
        return self.rank + (target_stage - self.pp_rank) * self.parallel_config.tensor_parallel_size


class SamplingConfig(Struct, frozen=True, kw_only=True):
    """Server-wide sampling defaults, and what logprobs report."""

    seed: int | None = None  # Generates the seeds of requests that give none.
    generation_config: str = "auto"  # "auto", "vllm" (neutral defaults) or a directory.
    override_generation_config: dict[str, Any] = {}
    logprobs_mode: LogprobsMode = "raw_logprobs"


class LimitsConfig(Struct, frozen=True, kw_only=True):
    """The limits on one request, and on the queue of all requests."""

    max_logprobs: int = 20  # -1: the whole vocabulary.
    max_stop_strings: int = 64
    max_completion_prompts: int = 1024
    max_n_sequences: int = 1024  # Prompts times n.
    max_num_bad_words: int = 128
    max_num_queued_reqs: int = 2048  # Running or waiting, each choice counted.
    max_num_queued_tokens: int = 2_000_000  # Prompt tokens of requests with no output yet.
    max_queue_seconds: float = 0  # Until a request begins to run. 0: no limit.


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

    chat_template: str | None = None  # Jinja source, not a path.
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    default_chat_template_kwargs: dict[str, Any] = {}
    trust_request_chat_template: bool = False
    response_role: str = "assistant"
    exclude_tools_when_tool_choice_none: bool = False
    # A name that is not a ToolParserName or a ReasoningParserName acts as TEMPLATE_PARSER.
    tool_call_parser: str | None = None  # None: chosen from the template.
    reasoning_parser: str | None = None


class StructuredOutputsConfig(Struct, frozen=True, kw_only=True):
    """Defaults for structured outputs. Its encoding is hashed, as ChatConfig's is."""

    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    enable_in_reasoning: bool = False


class MultiModalConfig(Struct, frozen=True, kw_only=True):
    """Limits on image inputs, where they may be fetched from, and how they are processed."""

    max_images_per_prompt: int = 32
    language_model_only: bool = False
    mm_processor_kwargs: dict[str, Any] = {}
    trust_request_mm_kwargs: bool = True
    allowed_media_domains: tuple[str, ...] = ()  # Empty: any public one.
    allowed_local_media_path: str | None = None
    mm_processor_cache_gb: float = 0.25

    @property
    def is_enabled(self) -> bool:
        return self.max_images_per_prompt > 0 and not self.language_model_only


class TlsConfig(Struct, frozen=True, kw_only=True):
    """The certificates for HTTPS."""

    certfile: str
    keyfile: str | None = None
    ca_certs: str | None = None
    cert_reqs: int = 0


class CorsConfig(Struct, frozen=True, kw_only=True):
    """Which cross-origin requests a browser may make."""

    allowed_origins: tuple[str, ...] = ()
    allowed_methods: tuple[str, ...] = ("*",)
    allowed_headers: tuple[str, ...] = ("*",)
    allow_credentials: bool = False


class HttpConfig(Struct, frozen=True, kw_only=True):
    """The API server's listener, authentication and response options."""

    host: str = "127.0.0.1"
    port: int = 8000  # 0: any free port.
    uds: str | None = None
    root_path: str = ""
    api_keys: tuple[Secret, ...] = ()  # With a key file, those that it held at the start.
    api_key_file: str | None = None
    tls: TlsConfig | None = None
    cors: CorsConfig = CorsConfig()
    keep_alive_seconds: int = 5
    sse_keep_alive_seconds: float = 15  # 0: no keep-alive comments.
    shutdown_timeout_seconds: float = 25  # From the signal, so it includes the delay.
    shutdown_delay_seconds: float | None = None  # None: chosen by who can reach the listener.
    served_model_names: tuple[str, ...] = ()  # Empty: the model's name.
    check_model_name: bool = True
    enable_prompt_tokens_details: bool = False
    enable_force_include_usage: bool = False
    return_tokens_as_token_ids: bool = False
    enable_request_id_headers: bool = False
    enable_tokenizer_info_endpoint: bool = True
    stream_interval: int = 1
    store_responses: bool = True
    dev_mode: bool = False  # Whether the routes for training loops are on.


class LogConfig(Struct, frozen=True, kw_only=True):
    """What is logged, at which level and in which format."""

    level: str = "INFO"
    format: Literal["text", "json"] = "text"
    uvicorn_log_level: str = "INFO"
    enable_access_log: bool = True
    disable_access_log_for_endpoints: tuple[str, ...] = (
        "/health",
        "/ping",
        "/ready",
        "/metrics",
        "/load",
        "/status",
    )
    log_stats: bool = True
    enable_log_requests: bool = False
    enable_log_outputs: bool = False
    max_log_len: int | None = None


class ZmqEndpoint(Struct, frozen=True):
    """A ZeroMQ address, and whether to bind it or to connect to it."""

    address: str
    binds: bool


class ReplicaEndpoints(NamedTuple):
    """Where one replica's KV cache events are published, and where they can be asked for again."""

    events: ZmqEndpoint
    replay: ZmqEndpoint | None


class KVEventsConfig(Struct, frozen=True, kw_only=True):
    """The publishing of KV cache events."""

    endpoints: tuple[ReplicaEndpoints, ...]  # By replica.
    topic: str
    buffer_steps: int  # Batches that are kept for replay.
    hwm: int  # Batches that may wait for one subscriber. 0: no limit.
    max_queue_size: int  # Changes that may wait in a driver for the publisher.
    use_int_block_hashes: bool


class TracingConfig(Struct, frozen=True, kw_only=True):
    """Where OpenTelemetry traces are sent."""

    endpoint: str
    protocol: OtlpProtocol


class Config(Struct, frozen=True, kw_only=True):
    """The whole configuration, like vLLM's VllmConfig."""

    model: ModelConfig
    cache: CacheConfig = CacheConfig()
    kv_store: KVStoreConfig | None = None
    scheduler: SchedulerConfig = SchedulerConfig()
    speculative: SpeculativeConfig | None = DEFAULT_SPECULATION
    lora: LoraConfig | None = None
    device: DeviceConfig = DeviceConfig()
    parallel: ParallelConfig = ParallelConfig()
    sampling: SamplingConfig = SamplingConfig()
    limits: LimitsConfig = LimitsConfig()
    chat: ChatConfig = ChatConfig()
    structured_outputs: StructuredOutputsConfig = StructuredOutputsConfig()
    multimodal: MultiModalConfig = MultiModalConfig()
    http: HttpConfig = HttpConfig()
    log: LogConfig = LogConfig()
    kv_events: KVEventsConfig | None = None
    tracing: TracingConfig | None = None
    stall_timeout_seconds: float = 30

    @property
    def models(self) -> list[ModelConfig]:
        """The served model, and then the draft model if there is one."""
        if not (self.speculative and self.speculative.model):
            return [self.model]
        draft = structs.replace(
            self.model,
            name=self.speculative.model,
            revision=self.speculative.revision,
            hf_overrides={},
            model_impl="auto",
            runner="generate",
            convert="auto",
            pooler=PoolerConfig(),
            skip_tokenizer_init=True,
        )
        return [self.model, draft]

    @property
    def served_model_names(self) -> tuple[str, ...]:
        return self.http.served_model_names or (self.model.name,)
