"""This machine's roofline: its bandwidth and peak arithmetic, and the throughput they allow."""

import json
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple, Self

from msgspec import Struct
from workloads import Workload

from stoker import system
from stoker.errors import StokerError

PROBE = Path(__file__).with_suffix(".cpp")
CACHE_BYTES = 2  # For each number in a key or a value.


class Precision(NamedTuple):
    """The bits for each weight in the layers and in the LM head, and whether matmuls are int8."""

    layer_bits: float
    head_bits: float
    integer: bool


PRECISIONS = {
    "bfloat16": Precision(16, 16, integer=False),
    "w8a8": Precision(8, 8, integer=True),
    "w4a8": Precision(4.5, 8, integer=True),  # The half bit is the groups' scales.
}


class Machine(Struct, frozen=True):
    """The rates that limits.cpp measured."""

    processor: str
    cores: int
    bandwidth: float  # Bytes a second.
    float32: float  # Operations a second. A multiply and an add are two.
    bfloat16: float
    int8: float

    @property
    def float_peak(self) -> float:
        """The faster of float32 and bfloat16, since either can multiply bfloat16 weights."""
        return max(self.float32, self.bfloat16)

    def __str__(self) -> str:
        noun = "core" if self.cores == 1 else "cores"
        return (
            f"{self.processor}, {self.cores} {noun}: reads "
            f"{self.bandwidth / 1e9:,.0f} GB/s; peaks at {self.float32 / 1e9:,.0f} Gop/s in "
            f"float32, {self.bfloat16 / 1e9:,.0f} in bfloat16 and {self.int8 / 1e9:,.0f} in int8"
        )


class Shape(NamedTuple):
    """A decoder with gated MLPs, in which every layer attends to the whole context."""

    layers: int
    hidden: int
    mlp: int  # Of one expert, if there are several.
    queries: int  # The width of all heads together.
    keys: int
    vocab: int
    experts: int = 1
    experts_per_token: int = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            config = json.loads(path.read_text())
            config = config.get("text_config", config)
            hidden, heads = config["hidden_size"], config["num_attention_heads"]
            head_dim = config.get("head_dim") or hidden // heads
            return cls(
                layers=config["num_hidden_layers"],
                hidden=hidden,
                mlp=config.get("moe_intermediate_size") or config["intermediate_size"],
                queries=heads * head_dim,
                keys=(config.get("num_key_value_heads") or heads) * head_dim,
                vocab=config["vocab_size"],
                experts=config.get("num_experts") or config.get("num_local_experts") or 1,
                experts_per_token=config.get("num_experts_per_tok") or 1,
            )
        except (KeyError, ValueError) as error:
            raise StokerError(f"Cannot read the model's shape from {path}: {error!r}.") from None

    def layer_weights(self, tokens: int = 1) -> float:
        """The weights that this many tokens are expected to use, if they pick experts at random."""
        experts = self.experts * (1 - (1 - self.experts_per_token / self.experts) ** tokens)
        widths = 2 * self.queries + 2 * self.keys + 3 * self.mlp * experts
        return self.layers * self.hidden * widths

    @property
    def head_weights(self) -> int:
        return self.vocab * self.hidden


def measure_machine() -> Machine:
    """Compile limits.cpp for this processor, and run it on every usable core."""
    cores = system.usable_cores()
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
    with tempfile.TemporaryDirectory() as directory:
        program = f"{directory}/limits"
        output_of([*compiler, *flags, str(PROBE), "-o", program])
        rates = json.loads(output_of([program, str(cores)]))
    return Machine(system.processor_name(), cores, **rates)


def output_of(command: list[str]) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise StokerError(
            f"Cannot measure the machine: {getattr(error, 'stderr', '') or error}\n"
            "The probe needs a C++17 compiler, as c++ or in CXX."
        ) from None


def step_seconds(
    machine: Machine,
    shape: Shape,
    precision: Precision,
    *,
    rows: int,
    cached: int,
    new: int,
    prefix: int = 0,
) -> float:
    """The least time for a pass that adds `new` tokens to `rows` sequences of `cached` tokens.

    They come after a common prefix, which is read once.
    """
    bits = shape.layer_weights(rows * new) * precision.layer_bits
    bits += shape.head_weights * precision.head_bits
    cache = (prefix + rows * (cached + new)) * shape.layers * 2 * shape.keys * CACHE_BYTES
    # Only a sequence's last token goes through the head, and past the last layer's keys and values.
    skipped = shape.layer_weights() / shape.layers - 2 * shape.hidden * shape.keys
    matmul = 2 * rows * (new * shape.layer_weights() - (new - 1) * skipped + shape.head_weights)
    # A token attends to itself and every earlier one, with two matmuls: QK and PV.
    pairs = (shape.layers - 1) * new * (prefix + cached + (new + 1) / 2) + prefix + cached + new
    attention = 2 * 2 * rows * pairs * shape.queries
    floats = machine.float_peak
    peak = machine.int8 if precision.integer else floats
    return max((bits / 8 + cache) / machine.bandwidth, matmul / peak + attention / floats)


def throughput_limit(machine: Machine, shape: Shape, precision: Precision, work: Workload) -> float:
    """The most tokens a second on this workload, without compression or speculation.

    Requests run in waves: one pass for the prompts and first tokens, then one for each token.
    """
    if work.task:  # The fastest step is the first, with a prompt of any length.
        return 1 / step_seconds(machine, shape, precision, rows=1, cached=0, new=1)
    steps = [(0, work.prompt), *((work.prompt + done, 1) for done in range(work.output - 1))]
    waves = [min(work.concurrency, left) for left in range(work.requests, 0, -work.concurrency)]
    return work.tokens / sum(
        step_seconds(
            machine, shape, precision, rows=rows, cached=cached, new=new, prefix=work.prefix
        )
        for rows in waves
        for cached, new in steps
    )
