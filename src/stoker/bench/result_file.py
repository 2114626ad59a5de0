"""Writes the result file, with vLLM's name and keys."""

import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from stoker.bench import atomic_write
from stoker.bench.config import BenchmarkConfig, FileDataset, SaveConfig
from stoker.bench.request import RequestResult
from stoker.errors import StokerError, UsageError

FORMAT_VERSION = 1

_RESULT_PREFIXES = (b'{"date":', b'{\n    "model_id":')  # How result files start, in vLLM too.
CHOOSE_ANOTHER_JSON = "Choose another --output-json."
_CHOOSE_ANOTHER = "Choose another --result-dir or --result-filename."


class ResultFile:
    """The file that a result is saved to.

    It is checked before the run, so that an hour of measurement is not lost to a bad path.
    """

    def __init__(
        self, benchmark: BenchmarkConfig, save: SaveConfig, model: str, tokenizer_dir: Path | None
    ) -> None:
        self._benchmark = benchmark
        self._save = save
        self._model = model
        self._date = datetime.now().strftime("%Y%m%d-%H%M%S")
        self.path = save.directory / (save.filename or self._default_name())
        dataset_path = (
            benchmark.dataset.path if isinstance(benchmark.dataset, FileDataset) else None
        )
        model_dirs = list(filter(None, (tokenizer_dir, Path(model))))
        check_destination(self.path, dataset_path, model_dirs, _CHOOSE_ANOTHER)

    def would_replace(self) -> bool:
        """Whether `write` would replace data that the file already holds."""
        return not self._save.append and atomic_write.holds_data(self.path)

    def write(
        self, metrics: Mapping[str, Any], results: Sequence[RequestResult], tokenizer: str | None
    ) -> None:
        benchmark = self._benchmark
        save = self._save
        load = benchmark.load
        document: dict[str, Any] = {
            "date": self._date,
            "endpoint_type": benchmark.backend,
            "backend": benchmark.backend,
            "label": save.label,
            "model_id": self._model,
            "tokenizer_id": tokenizer,
            "num_prompts": len(results),
            **save.metadata,
            "stoker_format_version": FORMAT_VERSION,
            # JSON has no infinity.
            "request_rate": load.request_rate if math.isfinite(load.request_rate) else "inf",
            "burstiness": load.burstiness if math.isfinite(load.burstiness) else "inf",
            "max_concurrency": load.max_concurrency,
        }
        if load.ramp_up:
            document["ramp_up_strategy"] = load.ramp_up.strategy
            document["ramp_up_start_rps"] = load.ramp_up.start_rps
            document["ramp_up_end_rps"] = load.ramp_up.end_rps
        document.update(metrics)
        if save.detailed:
            document.update(_per_request_details(results, benchmark.endpoint.is_pooling))
        line = json.dumps(document).encode()
        try:
            if save.append:
                atomic_write.append_line(self.path, line)
            elif save.filename:
                atomic_write.replace(self.path, line)
            else:  # Runs that began in the same second have the same default name.
                self.path = atomic_write.create_numbered(self.path, line)
        except OSError as error:
            raise _write_error(self.path, error, _save_elsewhere(line, _CHOOSE_ANOTHER)) from None

    def _default_name(self) -> str:
        load = self._benchmark.load
        parts = [self._save.label or self._benchmark.backend]
        if ramp := load.ramp_up:
            parts.append(f"ramp-up-{ramp.strategy}-{ramp.start_rps:g}qps-{ramp.end_rps:g}qps")
        else:
            parts.append(f"{load.request_rate}qps")
        if load.max_concurrency:
            parts.append(f"concurrency{load.max_concurrency}")
        return "-".join([*parts, Path(self._model).name, self._date]) + ".json"


def write_offline_result(path: Path, model: str, result: Mapping[str, Any]) -> None:
    """Write the --output-json of `bench latency` or `bench throughput`."""
    document = {"model_id": model, **result, "stoker_format_version": FORMAT_VERSION}
    data = json.dumps(document, indent=4).encode()
    try:
        atomic_write.replace(path, data)
    except OSError as error:
        raise _write_error(path, error, _save_elsewhere(data, CHOOSE_ANOTHER_JSON)) from None


def check_destination(
    path: Path, dataset_path: Path | None, model_dirs: Sequence[Path], remedy: str
) -> None:
    """Make a result file's directory, and refuse a path that cannot or must not be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if what := _identify_input(path, dataset_path, model_dirs):
            raise UsageError(f"The result file {path} is {what}.", remedy)
        atomic_write.check_writable(path)
    except OSError as error:
        raise _write_error(path, error, remedy) from None


def _identify_input(
    path: Path, dataset_path: Path | None, model_dirs: Sequence[Path]
) -> str | None:
    """Say which of the benchmark's inputs the path leads to, even through a link, if any."""
    if not path.is_file():
        return None
    if dataset_path and path.samefile(dataset_path):
        return "the dataset"
    with path.open("rb") as file:
        start = file.read(max(map(len, _RESULT_PREFIXES)))
    if not start or start.startswith(_RESULT_PREFIXES):
        return None  # Results may be kept in a model's directory.
    for directory in model_dirs:
        if any(each.is_file() and each.samefile(path) for each in directory.glob("*")):
            return "a file of the model or its tokenizer"
    return None


def _write_error(path: Path, error: OSError, remedy: str) -> StokerError:
    return StokerError(f"Cannot write the result file {path}: {error.strerror}.", remedy)


def _save_elsewhere(line: bytes, remedy: str) -> str:
    """Save the result in a temporary directory instead, and return a sentence that says where."""
    try:
        path = Path(tempfile.mkdtemp(prefix="stoker-bench-")) / "result.json"
        atomic_write.replace(path, line)
    except OSError:
        return f"It is unchanged. {remedy}"
    return f"It is unchanged, and this run's result is in {path}."


def _per_request_details(results: Sequence[RequestResult], is_pooling: bool) -> dict[str, Any]:
    details: dict[str, Any] = {
        "input_lens": [result.input_tokens for result in results],
        "start_times": [result.start_time for result in results],
        "errors": [result.error for result in results],
    }
    if is_pooling:
        return details
    return details | {
        "output_lens": [result.output_len for result in results],
        "ttfts": [result.ttft for result in results],
        "itls": [result.itls for result in results],
        "generated_texts": [result.text for result in results],
    }
