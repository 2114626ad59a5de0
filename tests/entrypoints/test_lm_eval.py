"""The real lm-eval under `stoker as-vllm`, compared with its own transformers back end."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support import adapters, tiny
from tests.support.server import STOKER, clean_environment

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import eval_tasks

METRICS = {
    "ledger_choice": "acc,none",
    "ledger_answer": "exact_match,stripped",
    "ledger_text": "bits_per_byte,none",
}
TASKS = tuple(METRICS)


def evaluate(directory, backend, model_args, flags):
    """Return the metrics and each sample's responses, by task."""
    command = [
        *(*STOKER, "as-vllm", "lm_eval", "--model", backend, "--model_args", model_args),
        *("--include_path", "tasks", "--tasks", ",".join(TASKS), "--device", "cpu"),
        *("--log_samples", "--output_path", backend, *flags),
    ]
    environment = clean_environment() | {
        "HF_DATASETS_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(directory / "cache"),
        "OMP_NUM_THREADS": "1",
    }
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    def read(pattern):
        (path,) = (directory / backend).glob(f"*/{pattern}")
        return path.read_text()

    responses = {
        task: [json.loads(line)["resps"] for line in read(f"samples_{task}_*").splitlines()]
        for task in TASKS
    }
    return json.loads(read("results_*"))["results"], responses


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tiny llama with no padding in its vocabulary, which `--model hf` drops under an adapter."""
    vocab_size = tiny.make_tokenizer(byte_level=True).get_vocab_size()
    return tiny.write_checkpoint(tmp_path_factory.mktemp("model"), "llama", vocab_size=vocab_size)


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("is_tuned", [False, True], ids=["base", "chat template and adapter"])
def test_scores_are_those_of_transformers(model, tmp_path, is_tuned):
    eval_tasks.write_tasks(tmp_path / "tasks", num_questions=3)
    our_args = their_args = f"pretrained={model},dtype=float32"
    flags = ["--num_fewshot", "2"]
    if is_tuned:
        adapter = adapters.write_adapter(tmp_path / "adapter", model)
        our_args += f",lora_local_path={adapter}"
        their_args += f",peft={adapter}"
        flags.append("--apply_chat_template")

    our_metrics, ours = evaluate(tmp_path, "vllm", our_args, [*flags, "--batch_size", "auto"])
    their_metrics, theirs = evaluate(tmp_path, "hf", their_args, flags)

    def choices(responses):
        return [choice for question in responses["ledger_choice"] for (choice,) in question]

    assert len(choices(ours)) == 12
    for (logprob, is_greedy), expected in zip(choices(ours), choices(theirs), strict=True):
        assert float(logprob) == pytest.approx(float(expected[0]), rel=1e-4)
        assert is_greedy == expected[1]
    for [[logprob]], [[expected]] in zip(ours["ledger_text"], theirs["ledger_text"], strict=True):
        assert float(logprob) == pytest.approx(float(expected), rel=1e-4)
    assert ours["ledger_answer"] == theirs["ledger_answer"]
    for task, metric in METRICS.items():
        assert our_metrics[task][metric] == pytest.approx(their_metrics[task][metric], rel=1e-4)
