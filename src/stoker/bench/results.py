"""The result file, with vLLM's name and keys."""

import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from stoker.bench import files
from stoker.bench.options import Benchmark, FileData, Saving
from stoker.bench.reply import Reply
from stoker.errors import StokerError, UsageError

FORMAT_VERSION = 1

_OPENING = b'{"date":'  # Of vLLM's results too.
_CHOOSE_ANOTHER = "Choose another --result-dir or --result-filename."


class ResultFile:
    """Made before the run, so that an hour of measurement is not lost to a bad path."""

    def __init__(
        self, benchmark: Benchmark, saving: Saving, model: str, tokenizer_folder: Path | None
    ) -> None:
        self._benchmark, self._saving, self._model = benchmark, saving, model
        self._date = datetime.now().strftime("%Y%m%d-%H%M%S")
        self.path = saving.folder / (saving.filename or self._default_name())
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._check_is_no_input(tokenizer_folder)
            files.check_writable(self.path)
        except OSError as error:
            raise self._cannot_write(error, _CHOOSE_ANOTHER) from None

    def would_replace(self) -> bool:
        """Whether `write` would take the place of something that the file holds now."""
        return not self._saving.append and files.holds_data(self.path)

    def write(
        self, figures: Mapping[str, Any], replies: Sequence[Reply], tokenizer: str | None
    ) -> None:
        benchmark, saving, load = self._benchmark, self._saving, self._benchmark.load
        result: dict[str, Any] = {
            "date": self._date,
            "endpoint_type": benchmark.backend,
            "backend": benchmark.backend,
            "label": saving.label,
            "model_id": self._model,
            "tokenizer_id": tokenizer,
            "num_prompts": len(replies),
            **saving.metadata,
            "stoker_format_version": FORMAT_VERSION,
            # JSON has no infinity.
            "request_rate": load.rate if math.isfinite(load.rate) else "inf",
            "burstiness": load.burstiness if math.isfinite(load.burstiness) else "inf",
            "max_concurrency": load.concurrency,
        }
        if load.ramp:
            result["ramp_up_strategy"] = load.ramp.strategy
            result["ramp_up_start_rps"] = load.ramp.start
            result["ramp_up_end_rps"] = load.ramp.end
        result.update(figures)
        if saving.detailed:
            result.update(_details(replies))
        line = json.dumps(result).encode()
        try:
            if saving.append:
                files.append_line(self.path, line)
            elif saving.filename:
                files.replace(self.path, line)
            else:  # Runs that began in the same second have the same default name.
                self.path = files.create_numbered(self.path, line)
        except OSError as error:
            raise self._cannot_write(error, _save_elsewhere(line)) from None

    def _default_name(self) -> str:
        load = self._benchmark.load
        parts = [self._saving.label or self._benchmark.backend]
        if ramp := load.ramp:
            parts.append(f"ramp-up-{ramp.strategy}-{ramp.start:g}qps-{ramp.end:g}qps")
        else:
            parts.append(f"{load.rate}qps")
        if load.concurrency:
            parts.append(f"concurrency{load.concurrency}")
        return "-".join([*parts, Path(self._model).name, self._date]) + ".json"

    def _check_is_no_input(self, tokenizer_folder: Path | None) -> None:
        """Files are compared, not names, so links and other spellings of a path count."""
        if not self.path.is_file():
            return
        data = self._benchmark.data
        if isinstance(data, FileData) and self.path.samefile(data.path):
            raise UsageError(f"The result file {self.path} is the data set.", _CHOOSE_ANOTHER)
        with self.path.open("rb") as file:
            if file.read(len(_OPENING)) in (b"", _OPENING):
                return  # Results may be kept in a model's folder.
        for folder in filter(None, (tokenizer_folder, Path(self._model))):
            if any(each.is_file() and each.samefile(self.path) for each in folder.glob("*")):
                raise UsageError(
                    f"The result file {self.path} is a file of the model or its tokenizer.",
                    _CHOOSE_ANOTHER,
                )

    def _cannot_write(self, error: OSError, remedy: str) -> StokerError:
        return StokerError(f"Cannot write the result file {self.path}: {error.strerror}.", remedy)


def _save_elsewhere(line: bytes) -> str:
    """Keeps a measurement whose file cannot be written, and says where."""
    try:
        path = Path(tempfile.mkdtemp(prefix="stoker-bench-")) / "result.json"
        files.replace(path, line)
    except OSError:
        return f"It is unchanged. {_CHOOSE_ANOTHER}"
    return f"It is unchanged, and this run's result is in {path}."


def _details(replies: Sequence[Reply]) -> dict[str, Any]:
    return {
        "input_lens": [reply.input_tokens for reply in replies],
        "output_lens": [reply.generated for reply in replies],
        "start_times": [reply.sent for reply in replies],
        "ttfts": [reply.ttft for reply in replies],
        "itls": [reply.gaps for reply in replies],
        "generated_texts": [reply.text for reply in replies],
        "errors": [reply.error for reply in replies],
    }
