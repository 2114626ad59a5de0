"""A benchmark's configuration, as frozen values. The command line supplies the defaults."""

import math
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from stoker.config import Secret

# The route of each backend that embeds or scores, and so generates nothing.
POOLING_ROUTES = {
    "openai-embeddings": "/v1/embeddings",
    "openai-embeddings-chat": "/v1/embeddings",
    "infinity-embeddings": "/embeddings",
    "vllm-pooling": "/pooling",
    "vllm-rerank": "/v1/rerank",
}


class Endpoint(Struct, frozen=True, kw_only=True):
    """The route that requests go to, and how to connect to it."""

    url: str  # The route, in full.
    is_chat: bool = False  # A prompt is sent as a message.
    is_pooling: bool = False  # The reply is one body, with embeddings or scores.
    headers: dict[str, Secret] = {}
    insecure: bool = False  # Do not verify the TLS certificate.
    proxy: Secret | None = None  # Its URL may hold a password.
    timeout_seconds: float


class RampUp(Struct, frozen=True, kw_only=True):
    """A request rate that rises from `start_rps` to `end_rps` over the run."""

    strategy: Literal["linear", "exponential"]
    start_rps: float
    end_rps: float


class LoadConfig(Struct, frozen=True, kw_only=True):
    """When requests are sent, and how many may be in flight."""

    request_rate: float = math.inf
    burstiness: float = 1.0
    ramp_up: RampUp | None = None
    max_concurrency: int | None = None
    seed: int = 0


class RandomDataset(Struct, frozen=True, kw_only=True):
    """The `random` dataset. Each length varies by its ratio, up and down."""

    input_len: int
    output_len: int
    input_range_ratio: float = 0.0
    output_range_ratio: float = 0.0
    prefix_len: int = 0
    batch_size: int = 1  # Prompts in one request to a pooling model.


class RerankDataset(Struct, frozen=True, kw_only=True):
    """The `random-rerank` dataset: one random query, and random documents to rank for it."""

    input_len: int
    range_ratio: float = 0.0
    batch_size: int = 1
    is_cross_encoder: bool = True  # If not, the query is an input of its own.


class PrefixRepetitionDataset(Struct, frozen=True, kw_only=True):
    """The `prefix_repetition` dataset: random prompts that share a few prefixes."""

    prefix_len: int
    suffix_len: int
    num_prefixes: int
    output_len: int
    shuffle: bool = True


class FileDataset(Struct, frozen=True, kw_only=True):
    """The `sharegpt` or `custom` dataset, read from a file."""

    format: Literal["sharegpt", "custom"]
    path: Path
    output_len: int | None = None  # None: each entry's own.
    shuffle: bool = True
    oversample: bool = True
    apply_template: bool = False
    chat_template_kwargs: dict[str, Any] = {}


Dataset = RandomDataset | RerankDataset | PrefixRepetitionDataset | FileDataset


class ReportConfig(Struct, frozen=True, kw_only=True):
    """Which metrics and percentiles to report, and the limits that define goodput."""

    metrics: tuple[str, ...]
    percentiles: tuple[float, ...]
    goodput_ms: dict[str, float] = {}


class SaveConfig(Struct, frozen=True, kw_only=True):
    """Where and how to save the result as JSON."""

    directory: Path
    filename: str | None
    append: bool
    detailed: bool
    label: str | None
    metadata: dict[str, str]


class BenchmarkConfig(Struct, frozen=True, kw_only=True):
    """Everything that one run of `stoker bench serve` needs."""

    backend: str
    endpoint: Endpoint
    model: str | None
    served_model_name: str | None
    tokenizer: str | None
    tokenizer_mode: Literal["auto", "hf"]
    skip_tokenizer_init: bool
    ready_timeout_seconds: float
    dataset: Dataset
    num_prompts: int  # 0: every entry of the file.
    num_warmups: int
    load: LoadConfig
    extra_body: dict[str, Any]  # Added to the body of every request.
    lora_modules: tuple[str, ...]
    is_lora_round_robin: bool
    id_prefix: str
    report: ReportConfig
    save: SaveConfig | None
    show_progress: bool


class OfflineConfig(Struct, frozen=True, kw_only=True):
    """What the benchmarks that start an engine of their own have in common."""

    n: int
    detokenize: bool
    output_json: Path | None


class LatencyConfig(OfflineConfig, frozen=True, kw_only=True):
    """One run of `stoker bench latency`."""

    input_len: int
    output_len: int
    batch_size: int
    num_iters_warmup: int
    num_iters: int


class ThroughputConfig(OfflineConfig, frozen=True, kw_only=True):
    """One run of `stoker bench throughput`."""

    dataset: Dataset
    num_prompts: int  # 0: every entry of the file.
    num_warmups: int
    lora_path: str | None
    is_lora_round_robin: bool
