"""The result file, with vLLM's name and keys."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from stoker.bench.options import Benchmark, Saving
from stoker.bench.reply import Reply
from stoker.errors import StokerError

FORMAT_VERSION = 1


class ResultFile:
    """Made before the run, so that an hour of measurement is not lost to a bad path."""

    def __init__(self, benchmark: Benchmark, saving: Saving, model: str) -> None:
        self._benchmark, self._saving, self._model = benchmark, saving, model
        self._date = datetime.now().strftime("%Y%m%d-%H%M%S")
        self.path = saving.folder / (saving.filename or self._default_name())
        with self._explained():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            existed = os.path.lexists(self.path)
            self.path.open("ab").close()
            if not existed:
                self.path.unlink()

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
        with self._explained():
            if saving.append and self._last_line_is_open():
                line = b"\n" + line
            with self.path.open("ab" if saving.append else "wb") as file:
                file.write(line)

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

    def _last_line_is_open(self) -> bool:
        if not self.path.is_file() or not self.path.stat().st_size:
            return False
        with self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read() != b"\n"

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StokerError(
                f"Cannot write the result file {self.path}: {error.strerror}.",
                "Choose another --result-dir or --result-filename.",
            ) from None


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
