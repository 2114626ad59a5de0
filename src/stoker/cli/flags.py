"""Every flag of `stoker serve`, by help group. Parsing, checking and help all read this table.

A row `works` (it sets a field of Config), is `ignored` (with a log line, since it changes no
result) or is `refused` (it would change results, capacity or security, and is not built).
"""

from typing import get_args

from stoker.cli import kinds as k
from stoker.cli.ignored_flags import IGNORED
from stoker.cli.numbers import integer, number
from stoker.cli.refused_flags import REFUSED
from stoker.cli.rows import Flag, works
from stoker.config import LogprobsMode

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"

MODEL = works("--model", k.MODEL, "model.name", "A hub id or a folder; usually given first, bare")
CONFIG = works("--config", k.FILE, "", "A YAML file of flags; the command line wins")
STRICT_ENVIRONMENT = works(
    "--fail-on-environ-validation", k.SWITCH, "", "Make an unknown VLLM_* variable an error"
)

_RANKS = integer(1, 256)

# One flag a line reads as a table.
# fmt: off
GROUPS: dict[str, tuple[Flag, ...]] = {
    "model": (
        MODEL,
        works("--revision", k.TEXT, "model.revision", "Branch, tag or commit on the hub"),
        works("--dtype", k.DTYPE, "model.dtype", "Precision; auto is the checkpoint's"),
        works("--quantization -q", k.QUANTIZATION, "model.quantization",
              "w8a8 and w4a8 round the weights as they load; a stored format is detected"),
        works("--max-model-len", k.CONTEXT_LENGTH, "model.max_len",
              "Prompt plus output; auto or -1 is the longest that fits"),
        works("--load-format", k.LOAD_FORMAT, "model.dummy_weights", "dummy makes up the weights"),
        works("--config-format", k.CONFIG_FORMAT, "", "Either means config.json"),
        works("--hf-overrides", k.OBJECT, "model.hf_overrides", "Patches config.json"),
        works("--rope-scaling", k.OBJECT, "model.hf_overrides.rope_scaling",
              "Sets rope_scaling in --hf-overrides"),
        works("--rope-theta", number("X", high=1e15, positive=True),
              "model.hf_overrides.rope_theta", "Sets rope_theta in --hf-overrides"),
        works("--tokenizer", k.PATH, "model.tokenizer", "Another hub id or folder to take it from"),
        works("--tokenizer-revision", k.TEXT, "model.tokenizer_revision", "Its revision"),
        works("--tokenizer-mode", k.TOKENIZER_MODE, "model.tokenizer_mode",
              "auto follows tokenizer.json; hf tokenizes exactly as transformers does"),
        works("--skip-tokenizer-init", k.SWITCH, "model.skip_tokenizer", "Token ids in and out"),
        works("--download-dir", k.PATH, "model.hub.download_dir", "In place of the hub's cache"),
        works("--hf-token", k.HUB_TOKEN, "model.hub.token", "For gated and private models"),
    ),
    "engine": (
        works("--kv-cache-memory-bytes", k.COUNT, "cache.size_bytes", "KV pool size, such as 4G"),
        works("--num-gpu-blocks-override", k.COUNT, "cache.blocks", "KV pool size in blocks"),
        works("--gpu-memory-utilization --device-memory-utilization", k.SHARE,
              "cache.memory_utilization",
              "Share of memory for weights and KV pool; on CPU, of RAM"),
        works("--kv-cache-dtype", k.CACHE_DTYPE, "cache.dtype", "auto is the model's precision"),
        works("--block-size", k.BLOCK_SIZE, "cache.block_size", "Tokens in a KV block"),
        works("--enable-prefix-caching", k.SWITCH, "cache.prefix_caching",
              "Reuse the work on a shared start of prompts"),
        works("--max-num-batched-tokens", k.COUNT, "scheduler.max_batched_tokens",
              "Most tokens in one step"),
        works("--max-num-seqs", k.COUNT, "scheduler.max_seqs", "Most sequences in one step"),
        works("--max-num-active-seqs", k.COUNT, "scheduler.max_active_seqs",
              "Lowers --max-num-seqs to this"),
        works("--enable-chunked-prefill", k.SWITCH, "scheduler.chunked_prefill",
              "Spread a long prompt over several steps"),
        works("--long-prefill-token-threshold", k.NATURAL, "scheduler.long_prefill_threshold",
              "Most tokens of one prompt in a shared step; 0 is no cap"),
        works("--scheduling-policy", k.choice("fcfs", "priority"), "scheduler.policy",
              "priority serves lower numbers first"),
        works("--max-num-queued-reqs", k.COUNT, "limits.queued_requests",
              "Answer 503 beyond this many requests"),
        works("--max-num-queued-tokens", k.COUNT, "limits.queued_tokens",
              "Answer 503 beyond this many prompt tokens"),
        works("--enforce-eager", k.SWITCH, "device.eager", "Do not record and replay steps"),
        works("--device", k.choice("auto", "cpu", "cuda", "npu"), "device.kind",
              "auto takes a GPU or an NPU if there is one"),
        works("--batch-invariant", k.SWITCH, "device.invariant",
              "Equal bits in any batch on a GPU too"),
        works("--async-scheduling", k.SWITCH, "scheduler.overlap",
              "Plan a step while the last one runs; on by default on accelerators"),
    ),
    "scaling": (
        works("--tensor-parallel-size -tp", _RANKS, "parallel.tensor",
              "Ranks that split each layer"),
        works("--pipeline-parallel-size -pp", _RANKS, "parallel.pipeline",
              "Stages that split the layers"),
        works("--data-parallel-size -dp", _RANKS, "parallel.data", "Replicas behind one port"),
        works("--enable-expert-parallel -ep", k.SWITCH, "parallel.experts",
              "Spread whole experts over all tensor and data ranks"),
        works("--api-server-count -asc", integer(1, 64), "parallel.fronts",
              "HTTP processes on the port"),
        works("--distributed-executor-backend", k.choice("mp", "uni", "ray"), "parallel.backend",
              "With ray, ranks run on the cluster of RAY_ADDRESS"),
    ),
    "store": (
        works("--kv-store", k.DIRECTORIES, "store.directories",
              "Keep KV blocks here, for later starts and other servers"),
        works("--kv-store-size", k.STORE_SIZE, "store.capacity", "Its capacity; by default 32G"),
        works("--kv-offloading-size", k.GIB, "store.memory", "Keep this much in host memory"),
        works("--kv-offloading-backend", k.choice("native", "lmcache"), "", "Both mean our store"),
        works("--kv-transfer-config", k.OBJECT, "store.transfer",
              "UCMConnector, OffloadingConnector or SharedStorageConnector"),
    ),
    "speculation": (
        works("--speculative-config -sc", k.OBJECT, "speculation", "Method ngram or draft_model"),
        works("--spec-method", k.WORD, "speculation.method", "Sets its method"),
        works("--spec-model --speculative-model", k.TEXT, "speculation.model", "Sets its model"),
        works("--spec-tokens --num-speculative-tokens", k.COUNT,
              "speculation.num_speculative_tokens", "Most guesses in a step"),
        works("--ngram-prompt-lookup-min", k.COUNT, "speculation.prompt_lookup_min",
              "Shortest match that ngram follows"),
        works("--ngram-prompt-lookup-max", k.COUNT, "speculation.prompt_lookup_max",
              "Longest match that it looks for"),
    ),
    "sampling": (
        works("--seed", k.NATURAL, "sampling.seed", "Seeds the requests that bring no seed"),
        works("--generation-config", k.GENERATION_CONFIG, "sampling.generation_config",
              "Source of sampling defaults; vllm is neutral"),
        works("--override-generation-config", k.OBJECT, "sampling.generation_overrides",
              "Patches those defaults"),
        works("--max-logprobs", integer(-1), "limits.logprobs", "Most for a token; -1 is no cap"),
        works("--logprobs-mode", k.choice(*get_args(LogprobsMode)), "sampling.logprobs_mode",
              "What logprobs report"),
    ),
    "chat": (
        works("--chat-template", k.CHAT_TEMPLATE, "chat.template", "In place of the model's own"),
        works("--chat-template-content-format", k.choice("auto", "string", "openai"),
              "chat.content_format", "How the template is given content; openai is a list"),
        works("--default-chat-template-kwargs", k.OBJECT, "chat.template_kwargs",
              "Template variables; a request's own win"),
        works("--trust-request-chat-template", k.SWITCH, "chat.trust_request_template",
              "Let a request bring a template"),
        works("--response-role", k.TEXT, "chat.response_role", "The role of replies"),
        works("--exclude-tools-when-tool-choice-none", k.SWITCH, "chat.exclude_unused_tools",
              "Keep such tools out of the prompt"),
        works("--tool-call-parser", k.TOOL_FORMAT, "chat.tool_format",
              "How the model writes calls; by default its template tells"),
        works("--enable-auto-tool-choice", k.SWITCH, "", "Always on"),
        works("--reasoning-parser", k.REASONING_FORMAT, "chat.reasoning_format",
              "Send reasoning apart from the answer"),
        works("--reasoning-config", k.OBJECT, "", "Its reasoning_parser sets --reasoning-parser"),
        works("--structured-outputs-config", k.STRUCTURED_OUTPUTS, "grammar",
              "Defaults for constrained output"),
    ),
    "images": (
        works("--limit-mm-per-prompt", k.IMAGE_LIMIT, "media.images", "Most images in a request"),
        works("--language-model-only", k.SWITCH, "media.text_only", "Load no vision tower"),
        works("--mm-processor-kwargs", k.OBJECT, "media.processor_kwargs",
              "How images are cut and resized; a request's own win"),
        works("--trust-request-mm-kwargs", k.SWITCH, "media.trust_request_kwargs",
              "Let a request bring mm_processor_kwargs"),
        works("--interleave-mm-strings", k.SWITCH, "", "Always on: an image stays in its place"),
        works("--mm-processor-cache-gb", k.GIB, "media.cache_gib", "Memory for prepared images"),
        works("--allowed-media-domains", k.NAMES, "media.domains", "Fetch images only from these"),
        works("--allowed-local-media-path", k.PATH, "media.local_path",
              "The folder that file: URLs may name"),
    ),
    "server": (
        works("--host", k.HOST, "http.host", 'Address to listen on; 0.0.0.0 or "" is all'),
        works("--port", k.PORT, "http.port", "0 takes any free port"),
        works("--uds", k.PATH, "http.uds", "Listen on a Unix socket instead"),
        works("--root-path", k.ROOT_PATH, "http.root_path", "Path prefix behind a proxy"),
        works("--served-model-name", k.NAMES, "http.served_names",
              "Names that clients may ask for, in place of MODEL"),
        works("--enable-prompt-tokens-details", k.SWITCH, "http.prompt_tokens_details",
              "Report cached tokens in usage"),
        works("--enable-force-include-usage", k.SWITCH, "http.force_include_usage",
              "Usage in every chunk"),
        works("--return-tokens-as-token-ids", k.SWITCH, "http.tokens_as_ids",
              "Write tokens in logprobs as token_id:N"),
        works("--enable-request-id-headers", k.SWITCH, "http.request_id_headers",
              "X-Request-Id on responses"),
        works("--enable-tokenizer-info-endpoint", k.SWITCH, "http.tokenizer_info",
              "Serve /tokenizer_info, which shows the chat template"),
        works("--stream-interval", k.COUNT, "http.stream_interval", "Tokens in a chunk"),
        works("--sse-keep-alive-interval", k.SECONDS, "http.heartbeat_seconds",
              "Between comment lines on a silent stream; 0 is none"),
        works("--shutdown-timeout", k.SECONDS, "http.shutdown_seconds",
              "Time for running requests to finish on exit"),
        works("--stall-timeout", number("SECONDS", positive=True), "stall_seconds",
              "Replace a worker that makes no progress for this long"),
        CONFIG,
        STRICT_ENVIRONMENT,
    ),
    "security": (
        works("--api-key", k.API_KEYS, "http.api_keys", "Clients must send one of these"),
        works("--ssl-certfile", k.FILE, "http.tls.certfile", "Serve HTTPS with this certificate"),
        works("--ssl-keyfile", k.FILE, "http.tls.keyfile", "Its private key, if kept apart"),
        works("--ssl-ca-certs", k.FILE, "http.tls.ca_certs", "Signers of client certificates"),
        works("--ssl-cert-reqs", integer(0, 2), "http.tls.cert_reqs",
              "Client certificates: 0 none, 1 optional, 2 required"),
        works("--allowed-origins", k.STRINGS, "http.cors.origins", "CORS origins"),
        works("--allowed-methods", k.STRINGS, "http.cors.methods", "CORS methods"),
        works("--allowed-headers", k.STRINGS, "http.cors.headers", "CORS headers"),
        works("--allow-credentials", k.SWITCH, "http.cors.credentials", "CORS credentials"),
    ),
    "logging": (
        works("--log-level", k.LOG_LEVEL, "log.level", "Level of Stoker's own log"),
        works("--logging-config", k.OBJECT, "",
              "Its log_level and formatter set --log-level and --log-format"),
        works("--log-format", k.choice("text", "json"), "log.format", "json is one object a line"),
        works("--enable-log-requests", k.SWITCH, "log.requests", "Log each request"),
        works("--enable-log-outputs", k.SWITCH, "log.outputs", "Log its output as well"),
        works("--disable-log-stats", k.OFF_SWITCH, "log.stats", "No periodic throughput line"),
        works("--max-log-len", k.NATURAL, "log.max_text", "Most characters of text in a log line"),
        works("--uvicorn-log-level", k.LOG_LEVEL, "log.http_level", "Level of the HTTP server"),
        works("--disable-uvicorn-access-log", k.OFF_SWITCH, "log.access", "No access log"),
        works("--disable-access-log-for-endpoints", k.COMMA_LIST, "log.access_skips",
              "Paths to keep out of the access log"),
    ),
    "ignored": IGNORED,
    "refused": REFUSED,
}
# fmt: on

FLAGS = tuple(flag for group in GROUPS.values() for flag in group)
