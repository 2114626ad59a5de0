"""What a benchmark is asked to do, as frozen values. The command line supplies the defaults."""

import math
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from stoker.config import Secret


class Target(Struct, frozen=True, kw_only=True):
    """Where requests go."""

    url: str  # The completions or chat route, in full.
    chat: bool = False
    headers: dict[str, Secret] = {}
    insecure: bool = False
    timeout_seconds: float


class Ramp(Struct, frozen=True, kw_only=True):
    strategy: Literal["linear", "exponential"]
    start: float
    end: float


class Load(Struct, frozen=True, kw_only=True):
    """When requests are sent."""

    rate: float = math.inf
    burstiness: float = 1.0
    ramp: Ramp | None = None
    concurrency: int | None = None
    seed: int = 0


class RandomData(Struct, frozen=True, kw_only=True):
    input_len: int
    output_len: int
    input_ratio: float = 0.0
    output_ratio: float = 0.0
    prefix_len: int = 0


class PrefixData(Struct, frozen=True, kw_only=True):
    prefix_len: int
    suffix_len: int
    prefixes: int
    output_len: int
    shuffle: bool = True


class FileData(Struct, frozen=True, kw_only=True):
    format: Literal["sharegpt", "custom"]
    path: Path
    output_len: int | None = None  # None: each entry's own.
    shuffle: bool = True
    oversample: bool = True
    apply_template: bool = False
    template_variables: dict[str, Any] = {}


class Report(Struct, frozen=True, kw_only=True):
    metrics: tuple[str, ...]
    percentiles: tuple[float, ...]
    goodput_ms: dict[str, float] = {}


class Saving(Struct, frozen=True, kw_only=True):
    folder: Path
    filename: str | None
    append: bool
    detailed: bool
    label: str | None
    metadata: dict[str, str]


class Benchmark(Struct, frozen=True, kw_only=True):
    backend: str
    target: Target
    model: str | None
    served_name: str | None
    tokenizer: str | None
    tokenizer_mode: Literal["auto", "hf"]
    skip_tokenizer: bool
    ready_seconds: float
    data: RandomData | PrefixData | FileData
    count: int  # 0: every entry of the file.
    warmups: int
    load: Load
    fields: dict[str, Any]  # Added to the body of every request.
    adapters: tuple[str, ...]
    adapters_in_turn: bool
    id_prefix: str
    report: Report
    saving: Saving | None
    progress: bool
