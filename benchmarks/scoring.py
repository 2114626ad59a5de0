"""Times lm-eval's five-shot multiple-choice tasks, on Stoker and on another engine or build.

    python benchmarks/scoring.py --baseline /other/venv/bin/python

The baseline is a Python that has lm-eval and a package named `vllm`. Both sides run the same
unmodified command, with lm-eval's `vllm` model. Scoring is the time from its first request until
it has all the results. The whole command also imports lm-eval and loads the model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from eval_tasks import write_tasks

TASKS = {"ledger_choice_sampled": "Drawn for each question", "ledger_choice": "Fixed"}
# lm-eval logs this before it scores, and it labels the progress bar that ends with the last result.
SCORING_LABEL = "Running loglikelihood requests"


class Run(NamedTuple):
    """One run of lm-eval."""

    scoring_seconds: float
    command_seconds: float
    loglikelihoods: list[float]  # Of every choice of every question.


def run_task(python: list[str], task: str, directory: Path, args: argparse.Namespace) -> Run:
    output = Path(tempfile.mkdtemp(dir=directory))
    command = [
        *(*python, "-m", "lm_eval", "--model", "vllm", "--tasks", task),
        *("--model_args", f"pretrained={args.model}", "--batch_size", args.batch_size),
        *("--include_path", str(directory), "--output_path", str(output), "--log_samples"),
    ]
    env = os.environ | {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(directory / "cache")}
    start = time.monotonic()
    with subprocess.Popen(
        command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stderr
        log = [(time.monotonic(), line) for line in process.stderr]
    command_seconds = time.monotonic() - start
    if process.returncode:
        sys.exit("".join(line for _, line in log))
    first, *_, last = (when for when, line in log if SCORING_LABEL in line)
    (samples,) = output.rglob("samples_*.jsonl")
    questions = map(json.loads, samples.read_text().splitlines())
    values = [float(value) for each in questions for value, _ in each["filtered_resps"]]
    return Run(last - first, command_seconds, values)


def describe(name: str, run: Run) -> str:
    return f"  {name}: scoring {run.scoring_seconds:.1f} s, command {run.command_seconds:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--baseline", metavar="PYTHON")
    parser.add_argument("--questions", type=int, default=40)
    parser.add_argument("--batch-size", default="auto")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    args = parser.parse_args()
    stoker = [sys.executable, "-m", "stoker", "as-vllm", sys.executable]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_tasks(directory, args.questions)
        for task in args.tasks:
            print(f"Examples: {TASKS[task]}", flush=True)
            ours = run_task(stoker, task, directory, args)
            print(describe("Stoker", ours), flush=True)
            if args.baseline:
                theirs = run_task([args.baseline], task, directory, args)
                pairs = zip(ours.loglikelihoods, theirs.loglikelihoods, strict=True)
                print(describe("Baseline", theirs))
                print(
                    f"  Speed-up: scoring {theirs.scoring_seconds / ours.scoring_seconds:.1f}x, "
                    f"command {theirs.command_seconds / ours.command_seconds:.1f}x. "
                    f"Loglikelihoods differ by at most {max(abs(a - b) for a, b in pairs):.2g}.",
                    flush=True,
                )


if __name__ == "__main__":
    main()
