"""Trains a model with TRL's GRPO while Stoker generates, and checks that the runs repeat.

    python benchmarks/grpo.py [MODEL] [--steps 10]

TRL runs unmodified in its colocate mode, twice. The second run has sleep mode, and its worker is
killed during a rollout. Both must give the same tokens and logprobs, and must end with the output
of a new server on the saved weights, which is not that of a server on the first weights.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from own_server import STOKER, serving
from transformers import AutoConfig

RUN = [*STOKER, "as-vllm", sys.executable, str(Path(__file__).with_name("grpo_run.py"))]


def train(model: str, directory: Path, *flags: str) -> dict:
    start = time.monotonic()
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "XDG_STATE_HOME": str(directory)}
    subprocess.run([*RUN, model, str(directory), *flags], check=True, env=environment)
    run = json.loads((directory / "run.json").read_text())
    print(
        f"{' '.join(flags)}: {time.monotonic() - start:.0f} s in all, "
        f"{run['resumed']} requests resumed after a worker's death, "
        f"and a median of {statistics.median(run['sync_seconds']):.2f} s for a weight update"
    )
    return run


async def probe_new_server(model: str, dtype: str, probe: dict) -> list:
    flags = ["--dtype", dtype, "--logprobs-mode", "processed_logprobs"]
    body = probe["fields"] | {"prompt": probe["prompt"], "return_token_ids": True}
    async with (
        serving(model, *flags, "--generation-config", "vllm") as server,
        server.session.post("/v1/completions", json=body, raise_for_status=True) as response,
    ):
        (choice,) = (await response.json())["choices"]
    return [choice["token_ids"], choice["logprobs"]["token_logprobs"]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    model, steps = arguments.model, arguments.steps

    with tempfile.TemporaryDirectory() as directory:
        plain = train(model, Path(directory, "plain"), f"--steps={steps}")
        faults = ("--sleep", f"--kill-at={steps // 2}")
        faulty = train(model, Path(directory, "faulty"), f"--steps={steps}", *faults)
        probe = faulty["probe"]
        # TRL trains and saves in float32, and its engine has the first checkpoint's dtype.
        dtype = str(AutoConfig.from_pretrained(model).dtype).removeprefix("torch.")
        before = asyncio.run(probe_new_server(model, dtype, probe))
        after = asyncio.run(probe_new_server(f"{directory}/faulty", dtype, probe))

    checks = {
        f"Both runs made {steps} rollouts": len(plain["rollouts"]) == steps,
        "Their tokens and logprobs are the same": plain["rollouts"] == faulty["rollouts"],
        "They end with the same output": plain["probe"] == probe,
        "A new server on the saved weights gives that output": after == probe["output"],
        "A server on the first weights gives another": before != probe["output"],
    }
    for claim, holds in checks.items():
        print(f"{claim}: {'yes' if holds else 'NO'}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
