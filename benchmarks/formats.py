"""Compares Stoker on real quantized checkpoints with transformers on their dequantized weights.

benchmarks/quantize.py writes the checkpoints, and the logprobs to expect of each. Every matrix that
the tool quantized must also stay quantized in Stoker.
"""

import argparse
import json
import sys
from pathlib import Path

import torch

from stoker.config import Config, ModelConfig, ModelImpl
from stoker.logs import format_bytes
from stoker.models import standalone
from stoker.worker.setup import set_up_worker

TOLERANCE = 1e-3


def compare(directory: Path, model_impl: ModelImpl) -> bool:
    expected = json.loads((directory / "expected.json").read_text())
    ids = expected["prompt_ids"]
    model = ModelConfig(name=directory.name, dtype="float32", model_impl=model_impl)
    config = Config(model=model)
    setup = set_up_worker(config, [directory])
    spec = setup.declared_models[0].spec
    standalone.load_weights(spec, setup.open_weights([directory])[0])
    (logits,) = standalone.compute_logits(setup.model, spec, [ids], [len(ids) - 4])
    logprobs = logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    error = float((logprobs - torch.tensor(expected["prompt_logprobs"])).abs().max())
    num_quantized, num_expected = len(spec.quant_specs), expected["num_quantized"]
    print(
        f"{directory.name:<26}{error:>9.1e}{num_quantized:>6} of {num_expected:<4}"
        f"{format_bytes(spec.weight_bytes):>10}{float((-logprobs.mean()).exp()):>12.1f}",
        flush=True,
    )
    return error < TOLERANCE and num_quantized == num_expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, help="the checkpoints")
    parser.add_argument("--model-impl", choices=["auto", "transformers"], default="auto")
    args = parser.parse_args()
    print(f"{'checkpoint':<26}{'error':>9}{'quantized':>14}{'weights':>10}{'perplexity':>12}")
    results = [compare(directory, args.model_impl) for directory in args.directories]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
