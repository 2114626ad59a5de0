"""`stoker bench latency` and `stoker bench throughput`, on a real engine."""

import json
import re
import subprocess
from statistics import mean

import pytest

from stoker.cli.main import main
from tests.support import adapters
from tests.support.server import STOKER, clean_environment


def run(line, *words):
    command = [*STOKER, "bench", *line.split(), *map(str, words)]
    environment = clean_environment() | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_latency_prints_and_saves_vllms_figures(tiny, tmp_path):
    line = "latency --input_len 40 --output-len 3 --batch-size 2 --num-iters 3 --num-iters-warmup 1"
    result = run(line, "--model", tiny(), "--output-json", "new/result.json")

    assert result.returncode == 0, result.stderr
    saved = json.loads((tmp_path / "new/result.json").read_text())
    assert (saved["model_id"], saved["stoker_format_version"]) == (str(tiny()), 1)
    assert len(saved["latencies"]) == 3
    assert saved["avg_latency"] == pytest.approx(mean(saved["latencies"]))
    assert list(saved["percentiles"]) == ["10", "25", "50", "75", "90", "99"]
    assert saved["percentiles"]["50"] == sorted(saved["latencies"])[1]
    assert result.stdout.splitlines() == [
        f"Avg latency: {saved['avg_latency']} seconds",
        *(f"{rank}% percentile latency: {s} seconds" for rank, s in saved["percentiles"].items()),
    ]


def test_throughput_counts_every_choice_and_no_warmup(tiny, tmp_path):
    line = "throughput --input-len 12 --output-len 5 --num-prompts 6 --n 2 --num-warmups 2"
    result = run(line, "--model", tiny(), "--output-json", "result.json")

    assert result.returncode == 0, result.stderr
    rates, *totals = result.stdout.splitlines()
    saved = json.loads((tmp_path / "result.json").read_text())
    seconds, num_tokens = saved["elapsed_time"], saved["total_num_tokens"]
    assert num_tokens - 60 == pytest.approx(72, abs=6)  # Random bytes may tokenize otherwise.
    assert totals == [
        f"Total num prompt tokens:  {num_tokens - 60}",
        "Total num output tokens:  60",
    ]
    assert saved == {
        "model_id": str(tiny()),
        "elapsed_time": seconds,
        "num_requests": 6,
        "total_num_tokens": num_tokens,
        "requests_per_second": 6 / seconds,
        "tokens_per_second": num_tokens / seconds,
        "stoker_format_version": 1,
    }
    assert re.sub(r"\d+\.\d\d", "X", rates) == (
        "Throughput: X requests/s, X total tokens/s, X output tokens/s"
    )


@pytest.mark.full
def test_throughput_of_a_file_with_adapters(tiny, tmp_path):
    adapter = adapters.write_adapter(tmp_path / "adapter", tiny())
    lines = [json.dumps({"prompt": "the fire", "output_tokens": count}) for count in (2, 3, 4)]
    (tmp_path / "data.jsonl").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    line = "throughput --dataset-name custom --dataset-path data.jsonl --custom-output-len -1"
    line += " --num-prompts 0 --enable-lora --max-loras 2 --lora-assignment round-robin"

    result = run(line, "--model", tiny(), "--lora-path", adapter)
    assert "Total num output tokens:  9" in result.stdout, result.stderr

    result = run(line, "--model", tiny(), "--lora-path", adapter, "--max-lora-rank", 1)
    assert (result.returncode, result.stdout, "rank" in result.stderr) == (1, "", True)


@pytest.mark.full
def test_a_run_that_would_mislead_or_overwrite_is_refused(tiny):
    result = run("latency --input-len 60 --output-len 5 --max-model-len 64", "--model", tiny())
    assert (result.returncode, "the context is 64 tokens" in result.stderr) == (2, True)

    result = run("latency", "--model", tiny(), "--output-json", tiny() / "config.json")
    assert (result.returncode, "is a file of the model" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("flags", "is_on"),
    [("latency", False), ("latency --enable-prefix-caching", True), ("throughput", True)],
)
def test_only_latency_turns_the_prefix_cache_off_by_default(monkeypatch, flags, is_on):
    configs = []
    monkeypatch.setattr("stoker.logs.configure", lambda config: None)
    for name in ("run_latency", "run_throughput"):
        monkeypatch.setattr(f"stoker.bench.offline.{name}", lambda _, each: configs.append(each))
    engine_flags = ["--model", "m", "--hf-overrides.rope_theta", "9", "-tp", "2"]
    assert main(["bench", *flags.split(), *engine_flags]) == 0
    (config,) = configs
    assert config.cache.enable_prefix_caching == is_on
    assert config.model.hf_overrides == {"rope_theta": 9}
    assert config.parallel.tensor_parallel_size == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("latency --use-beam-search", "it lacks --use-beam-search"),
        ("latency --num-iters 0", "1 or more"),
        ("latency --max-modle-len 9", "Did you mean --max-model-len?"),
        ("throughput --backend hf", "'hf' is not supported"),
        ("throughput --dataset-name burstgpt", "'burstgpt' is not supported"),
        ("throughput --dataset-name sharegpt", "needs --dataset-path"),
        ("throughput --enable-lora", "need each other"),
        ("throughput --lora-path adapter", "need each other"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(monkeypatch, capsys, line, message):
    monkeypatch.setattr("stoker.logs.configure", lambda config: None)
    assert main(["bench", *line.split(), "--model", "./absent"]) == 2
    assert message in capsys.readouterr().err
