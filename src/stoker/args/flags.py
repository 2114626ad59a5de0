"""The table of flags, by help group. Parsing, validation and help all read it.

A flag is `supported` (it takes effect, usually by setting a field of Config), `ignored` (accepted
with a log line, since it changes no result) or `refused` (it would change results, capacity or
security, and is not implemented).
"""

from typing import get_args

from stoker.args import arg_types as types
from stoker.args import pooling
from stoker.args.base import Flag, ignored, refused, supported
from stoker.args.ignored_flags import IGNORED
from stoker.args.numbers import integer, number
from stoker.args.refused_flags import REFUSED
from stoker.config import LogprobsMode, ModelImpl

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"

MODEL = supported(
    "--model", types.MODEL, "model.name", "Hugging Face model id or directory; usually positional"
)
CONFIG = supported("--config", types.FILE, "", "A YAML file of flags; the command line wins")
FAIL_ON_ENVIRON_VALIDATION = supported(
    "--fail-on-environ-validation", types.SWITCH, "", "Make an unknown VLLM_* variable an error"
)

_RANKS = integer(1, 256)
DATA_PARALLEL_SIZE = supported(
    "--data-parallel-size -dp",
    _RANKS,
    "parallel.data_parallel_size",
    "Number of data-parallel replicas",
)
DATA_PARALLEL_SIZE_LOCAL = supported(
    "--data-parallel-size-local -dpl",
    types.NATURAL,
    "",
    "Must equal --data-parallel-size, since one command starts every replica",
)

# Unformatted, so that it reads as a table.
# fmt: off
GROUPS: dict[str, tuple[Flag, ...]] = {
    "model": (
        MODEL,
        supported("--revision", types.TEXT, "model.revision",
                  "Branch, tag or commit on the Hugging Face Hub"),
        supported("--model-impl", types.choice(*get_args(ModelImpl)), "model.model_impl",
                  "auto takes a native family if there is one, or else the Transformers backend"),
        supported("--runner", types.choice("auto", "generate", "pooling"), "model.runner",
                  "pooling gives embeddings or scores; auto follows the checkpoint"),
        supported("--convert", types.choice("auto", "none", "embed", "classify"), "model.convert",
                  "Pool with this head, whatever the checkpoint's architecture"),
        supported("--task", pooling.TASK, "model.task", "Sets --runner and --convert"),
        supported("--pooler-config --override-pooler-config", pooling.POOLER_CONFIG,
                  "model.pooler", "Overrides for the checkpoint's pooling and activation"),
        supported("--dtype", types.DTYPE, "model.dtype",
                  "Data type of weights and activations; auto is the checkpoint's"),
        supported("--quantization -q", types.QUANTIZATION, "model.quantization",
                  "w8a8, w4a8 and fp8 quantize at load; a checkpoint's own format is detected"),
        supported("--max-model-len", types.MAX_MODEL_LEN, "model.max_model_len",
                  "Context length, prompt plus output; auto or -1 is the longest that fits"),
        supported("--load-format", types.LOAD_FORMAT, "model.dummy_weights",
                  "dummy uses random weights"),
        supported("--config-format", types.CONFIG_FORMAT, "", "Both values read config.json"),
        supported("--hf-overrides", types.OBJECT, "model.hf_overrides",
                  "Overrides for config.json"),
        supported("--rope-scaling", types.OBJECT, "model.hf_overrides.rope_scaling",
                  "Sets rope_scaling in --hf-overrides"),
        supported("--rope-theta", number("X", high=1e15, positive=True),
                  "model.hf_overrides.rope_theta", "Sets rope_theta in --hf-overrides"),
        supported("--tokenizer", types.PATH, "model.tokenizer",
                  "Model id or directory of the tokenizer; by default the model's"),
        supported("--tokenizer-revision", types.TEXT, "model.tokenizer_revision",
                  "Branch, tag or commit of the tokenizer"),
        supported("--tokenizer-mode", types.TOKENIZER_MODE, "model.tokenizer_mode",
                  "auto follows tokenizer.json; hf tokenizes exactly as transformers does"),
        supported("--skip-tokenizer-init", types.SWITCH, "model.skip_tokenizer_init",
                  "Load no tokenizer; prompts and outputs are token ids"),
        supported("--download-dir", types.PATH, "model.hub.download_dir",
                  "Directory for downloads; by default the Hugging Face cache"),
        supported("--hf-token", types.HF_TOKEN, "model.hub.token",
                  "Hugging Face token, for gated and private models"),
    ),
    "engine": (
        supported("--kv-cache-memory-bytes", types.COUNT, "cache.kv_cache_memory_bytes",
                  "KV cache size, such as 4G"),
        supported("--num-gpu-blocks-override", types.COUNT, "cache.num_gpu_blocks_override",
                  "KV cache size in blocks"),
        supported("--gpu-memory-utilization --device-memory-utilization", types.FRACTION,
                  "cache.gpu_memory_utilization",
                  "Fraction of GPU memory for weights and KV cache; on CPU, of RAM"),
        supported("--kv-cache-dtype", types.CACHE_DTYPE, "cache.cache_dtype",
                  "Data type of the KV cache; auto is the model's"),
        supported("--block-size", types.BLOCK_SIZE, "cache.block_size",
                  "Tokens per KV cache block"),
        supported("--enable-prefix-caching", types.SWITCH, "cache.enable_prefix_caching",
                  "Reuse cached KV blocks for prompts that share a prefix"),
        supported("--max-num-batched-tokens", types.COUNT, "scheduler.max_num_batched_tokens",
                  "Maximum tokens per step"),
        supported("--max-num-seqs", types.COUNT, "scheduler.max_num_seqs",
                  "Maximum sequences per step"),
        supported("--max-num-active-seqs", types.COUNT, "scheduler.max_num_active_seqs",
                  "Lowers --max-num-seqs to this"),
        supported("--enable-chunked-prefill", types.SWITCH, "scheduler.enable_chunked_prefill",
                  "Split a long prefill over several steps"),
        supported("--long-prefill-token-threshold", types.NATURAL,
                  "scheduler.long_prefill_token_threshold",
                  "Maximum prefill tokens of one request in a shared step; 0 is no limit"),
        supported("--scheduling-policy", types.choice("fcfs", "priority"), "scheduler.policy",
                  "priority serves lower numbers first"),
        supported("--max-num-queued-reqs", types.COUNT, "limits.max_num_queued_reqs",
                  "Return 503 beyond this many running and waiting requests"),
        supported("--max-num-queued-tokens", types.COUNT, "limits.max_num_queued_tokens",
                  "Return 503 beyond this many queued prompt tokens"),
        supported("--enforce-eager", types.SWITCH, "device.enforce_eager",
                  "Do not capture and replay steps (CUDA graphs on a GPU)"),
        supported("--device", types.choice("auto", "cpu", "cuda", "npu"), "device.device_type",
                  "auto takes a GPU or an NPU if there is one"),
        supported("--batch-invariant", types.SWITCH, "device.batch_invariant",
                  "Bit-identical output in any batch on a GPU; always so on CPU"),
        supported("--async-scheduling", types.SWITCH, "scheduler.async_scheduling",
                  "Schedule a step while the previous one runs; on by default on accelerators"),
    ),
    "scaling": (
        supported("--tensor-parallel-size -tp", _RANKS, "parallel.tensor_parallel_size",
                  "Number of tensor-parallel ranks"),
        supported("--pipeline-parallel-size -pp", _RANKS, "parallel.pipeline_parallel_size",
                  "Number of pipeline stages"),
        DATA_PARALLEL_SIZE,
        DATA_PARALLEL_SIZE_LOCAL,
        supported("--enable-expert-parallel -ep", types.SWITCH, "parallel.enable_expert_parallel",
                  "Distribute whole MoE experts over all TP and DP ranks"),
        supported("--api-server-count -asc", integer(1, 64), "parallel.api_server_count",
                  "Number of API server processes"),
        supported("--distributed-executor-backend", types.choice("mp", "uni", "ray"),
                  "parallel.distributed_executor_backend",
                  "With ray, ranks run on the cluster of RAY_ADDRESS"),
    ),
    "store": (
        supported("--kv-store", types.DIRECTORIES, "kv_store.directories",
                  "Offload KV blocks to these directories, for restarts and other servers"),
        supported("--kv-store-size", types.STORE_SIZE, "kv_store.capacity_bytes",
                  "Capacity of --kv-store; by default 32G"),
        supported("--kv-offloading-size", types.GIB, "kv_store.memory_bytes",
                  "Host memory for offloaded KV blocks"),
        supported("--kv-offloading-backend", types.choice("native", "lmcache"), "",
                  "Both values use Stoker's KV store"),
        supported("--kv-transfer-config", types.OBJECT, "kv_store.transfer",
                  "UCMConnector, OffloadingConnector or SharedStorageConnector"),
    ),
    "speculation": (
        supported("--speculative-config -sc", types.OBJECT, "speculative",
                  "Speculative decoding, with the method ngram or draft_model"),
        supported("--spec-method", types.WORD, "speculative.method",
                  "Sets method in --speculative-config"),
        supported("--spec-model --speculative-model", types.TEXT, "speculative.model",
                  "Sets model in --speculative-config"),
        supported("--spec-tokens --num-speculative-tokens", types.NATURAL,
                  "speculative.num_speculative_tokens",
                  "Maximum draft tokens per step; 0 turns speculation off"),
        supported("--ngram-prompt-lookup-min", types.COUNT, "speculative.prompt_lookup_min",
                  "Shortest n-gram to match"),
        supported("--ngram-prompt-lookup-max", types.COUNT, "speculative.prompt_lookup_max",
                  "Longest n-gram to match"),
    ),
    "sampling": (
        supported("--seed", types.NATURAL, "sampling.seed", "Seed for requests that give none"),
        supported("--generation-config", types.GENERATION_CONFIG, "sampling.generation_config",
                  "Source of sampling defaults; vllm is neutral"),
        supported("--override-generation-config", types.OBJECT,
                  "sampling.override_generation_config", "Overrides for the sampling defaults"),
        supported("--max-logprobs", integer(-1), "limits.max_logprobs",
                  "Maximum logprobs per token; -1 is no limit"),
        supported("--logprobs-mode", types.choice(*get_args(LogprobsMode)),
                  "sampling.logprobs_mode",
                  "Logprobs or logits, before or after logits processors"),
    ),
    "chat": (
        supported("--chat-template", types.CHAT_TEMPLATE, "chat.chat_template",
                  "Chat template to use instead of the model's"),
        supported("--chat-template-content-format", types.choice("auto", "string", "openai"),
                  "chat.chat_template_content_format",
                  "How message content is passed to the template; openai is a list of parts"),
        supported("--default-chat-template-kwargs", types.OBJECT,
                  "chat.default_chat_template_kwargs",
                  "Default chat_template_kwargs; a request's override them"),
        supported("--trust-request-chat-template", types.SWITCH, "chat.trust_request_chat_template",
                  "Allow chat_template in requests"),
        supported("--response-role", types.TEXT, "chat.response_role", "Role of response messages"),
        supported("--exclude-tools-when-tool-choice-none", types.SWITCH,
                  "chat.exclude_tools_when_tool_choice_none",
                  "Leave tools out of the prompt when tool_choice is none"),
        supported("--tool-call-parser", types.TOOL_CALL_PARSER, "chat.tool_call_parser",
                  "Parser for tool calls; by default detected from the chat template"),
        supported("--enable-auto-tool-choice", types.SWITCH, "", "Always on"),
        supported("--reasoning-parser", types.REASONING_PARSER, "chat.reasoning_parser",
                  "Parser that separates reasoning from content"),
        supported("--reasoning-config", types.OBJECT, "",
                  "Its reasoning_parser sets --reasoning-parser"),
        supported("--structured-outputs-config", types.STRUCTURED_OUTPUTS, "structured_outputs",
                  "Defaults for structured outputs"),
    ),
    "images": (
        supported("--limit-mm-per-prompt", types.IMAGE_LIMIT, "multimodal.max_images_per_prompt",
                  "Maximum images per request"),
        supported("--language-model-only", types.SWITCH, "multimodal.language_model_only",
                  "Load no vision encoder"),
        supported("--mm-processor-kwargs", types.OBJECT, "multimodal.mm_processor_kwargs",
                  "Default arguments of the image processor; a request's override them"),
        supported("--trust-request-mm-kwargs", types.SWITCH, "multimodal.trust_request_mm_kwargs",
                  "Allow mm_processor_kwargs in requests"),
        supported("--interleave-mm-strings", types.SWITCH, "",
                  "Always on: images keep their position in the text"),
        supported("--mm-processor-cache-gb", types.GIB, "multimodal.mm_processor_cache_gb",
                  "Size of the cache of processed images"),
        supported("--allowed-media-domains", types.NAMES, "multimodal.allowed_media_domains",
                  "Fetch images only from these domains"),
        supported("--allowed-local-media-path", types.PATH, "multimodal.allowed_local_media_path",
                  "Directory that file: URLs may read from"),
    ),
    "server": (
        supported("--host", types.HOST, "http.host", 'Address to listen on; 0.0.0.0 or "" is all'),
        supported("--port", types.PORT, "http.port", "0 takes any free port"),
        supported("--uds", types.PATH, "http.uds", "Listen on a Unix socket instead"),
        supported("--root-path", types.ROOT_PATH, "http.root_path", "Path prefix behind a proxy"),
        supported("--served-model-name", types.NAMES, "http.served_model_names",
                  "Model names in the API, instead of MODEL"),
        supported("--enable-prompt-tokens-details", types.SWITCH,
                  "http.enable_prompt_tokens_details", "Report cached tokens in usage"),
        supported("--enable-force-include-usage", types.SWITCH, "http.enable_force_include_usage",
                  "Include usage in every streamed chunk"),
        supported("--return-tokens-as-token-ids", types.SWITCH, "http.return_tokens_as_token_ids",
                  "Write tokens in logprobs as token_id:N"),
        supported("--enable-request-id-headers", types.SWITCH, "http.enable_request_id_headers",
                  "Add X-Request-Id to responses"),
        supported("--enable-tokenizer-info-endpoint", types.SWITCH,
                  "http.enable_tokenizer_info_endpoint",
                  "Serve /tokenizer_info, which shows the chat template"),
        supported("--stream-interval", types.COUNT, "http.stream_interval",
                  "Tokens per streamed chunk"),
        supported("--sse-keep-alive-interval", types.SECONDS, "http.sse_keep_alive_seconds",
                  "Time between keep-alive comments on an idle stream; 0 disables them"),
        supported("--shutdown-timeout", types.SECONDS, "http.shutdown_timeout_seconds",
                  "Time for running requests to finish on exit"),
        supported("--stall-timeout", number("SECONDS", positive=True), "stall_timeout_seconds",
                  "Replace a worker that makes no progress for this long"),
        CONFIG,
        FAIL_ON_ENVIRON_VALIDATION,
    ),
    "security": (
        supported("--api-key", types.API_KEYS, "http.api_keys", "Require one of these API keys"),
        supported("--ssl-certfile", types.FILE, "http.tls.certfile",
                  "Serve HTTPS with this certificate"),
        supported("--ssl-keyfile", types.FILE, "http.tls.keyfile",
                  "The certificate's private key, if in a separate file"),
        supported("--ssl-ca-certs", types.FILE, "http.tls.ca_certs",
                  "CA certificates to verify clients with"),
        supported("--ssl-cert-reqs", integer(0, 2), "http.tls.cert_reqs",
                  "Client certificates: 0 none, 1 optional, 2 required"),
        supported("--allowed-origins", types.STRINGS, "http.cors.allowed_origins", "CORS origins"),
        supported("--allowed-methods", types.STRINGS, "http.cors.allowed_methods", "CORS methods"),
        supported("--allowed-headers", types.STRINGS, "http.cors.allowed_headers", "CORS headers"),
        supported("--allow-credentials", types.SWITCH, "http.cors.allow_credentials",
                  "CORS credentials"),
    ),
    "logging": (
        supported("--log-level", types.LOG_LEVEL, "log.level", "Level of Stoker's own log"),
        supported("--logging-config", types.OBJECT, "",
                  "Its log_level and formatter set --log-level and --log-format"),
        supported("--log-format", types.choice("text", "json"), "log.format",
                  "json is one object a line"),
        supported("--enable-log-requests", types.SWITCH, "log.enable_log_requests",
                  "Log each request"),
        supported("--enable-log-outputs", types.SWITCH, "log.enable_log_outputs",
                  "Log each request's output as well"),
        supported("--disable-log-stats", types.INVERTED_SWITCH, "log.log_stats",
                  "Do not log periodic statistics"),
        supported("--max-log-len", types.NATURAL, "log.max_log_len",
                  "Maximum characters of a prompt or output in the log"),
        supported("--uvicorn-log-level", types.LOG_LEVEL, "log.uvicorn_log_level",
                  "Log level of the HTTP server"),
        supported("--disable-uvicorn-access-log", types.INVERTED_SWITCH, "log.enable_access_log",
                  "Turn off the access log"),
        supported("--disable-access-log-for-endpoints", types.COMMA_LIST,
                  "log.disable_access_log_for_endpoints", "Paths to keep out of the access log"),
    ),
    "ignored": IGNORED,
    "refused": REFUSED,
}
# fmt: on

FLAGS = tuple(flag for group in GROUPS.values() for flag in group)

# Flags that `stoker check` takes besides those above.
JSON_OUTPUT = supported("--json", types.SWITCH, "", "Print JSON")
CHECK_FLAGS = (
    JSON_OUTPUT,
    supported(
        "--device-memory",
        types.DEVICE_MEMORY,
        "device.memory_bytes",
        "Plan for a device with this much memory, such as 80G",
    ),
)

# Flags that `stoker run-batch` takes besides those above.
INPUT_FILE = supported(
    "--input-file -i --input",
    types.BATCH_FILE,
    "",
    "JSON Lines in UTF-8, plain or gzipped: a path, an http(s) URL, or - for stdin",
)
OUTPUT_FILE = supported(
    "--output-file -o --output",
    types.BATCH_FILE,
    "",
    "One result for each line; - is stdout, which cannot be resumed",
)
RUN_BATCH_FLAGS = (
    INPUT_FILE,
    OUTPUT_FILE,
    ignored("--url", types.TEXT, "run-batch opens no port"),
    ignored("--output-tmp-dir", types.TEXT, "the output is written straight to its file"),
    refused("--enable-metrics", types.SWITCH, "run-batch logs its progress, and opens no port"),
)
