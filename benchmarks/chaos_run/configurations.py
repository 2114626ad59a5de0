"""The configurations of the server that a run goes through."""

import json
from dataclasses import dataclass
from pathlib import Path

from chaos_run import workload
from tests.support import script

# A small KV cache and small steps bring preemption, eviction and chunking into play. A request of
# full length needs every block.
MAX_MODEL_LEN = 512
SMALL = (
    f"--max-model-len={MAX_MODEL_LEN}",
    f"--num-gpu-blocks-override={MAX_MODEL_LEN // 16}",
    "--max-num-batched-tokens=128",
    "--max-num-seqs=16",
)
# In a flag, MODEL stands for the model's directory, and STORE for the KV store's.
STORE = ("--kv-store=STORE", "--kv-store-size=4M", "--kv-offloading-size=0.001")
DRAFT_MODEL = "--speculative-config=" + json.dumps({"model": "MODEL", "num_speculative_tokens": 3})


@dataclass(frozen=True)
class Configuration:
    """A model and flags, the requests that suit them, and their share of a run's faults."""

    name: str
    model: str  # A tiny model's name in tests/support.
    share: int
    flags: tuple[str, ...] = ()
    mix: workload.Mix = workload.TEXT
    num_threads: int = 1

    @property
    def is_pooling(self) -> bool:
        return self.mix is workload.POOLING

    @property
    def is_encoder(self) -> bool:
        return self.model.startswith("bert")

    @property
    def parts(self) -> frozenset[str]:
        """What it has for faults to act on, beyond what every server has."""
        has_part = {
            "KV cache": not self.is_encoder,
            "store": STORE[0] in self.flags,
            "grammar": workload.structured in self.mix,
            "image helper": self.model == "llava",
            "several API servers": "--api-server-count=2" in self.flags,
        }
        return frozenset(part for part, is_there in has_part.items() if is_there)

    def arguments(self, model: Path, store_directory: Path) -> list[str]:
        """The arguments of `stoker serve`."""
        flags = [*(() if self.is_encoder else SMALL), *self.flags]
        if "grammar" in self.parts:
            flags += script.FLAGS[: script.FLAGS.index("--api-key")]
        flags = [flag.replace("MODEL", str(model)) for flag in flags]
        return [str(model), *(flag.replace("STORE", str(store_directory)) for flag in flags)]


CONFIGURATIONS = [
    Configuration("dense", "llama", 16),
    Configuration("recurrent", "qwen3_next", 12),
    Configuration("sliding-window", "gemma3_text", 10, ("--async-scheduling",)),
    Configuration("store", "llama", 8, (*STORE, "--api-server-count=2")),
    Configuration("agents", "qwen3", 3, STORE, workload.AGENT),
    Configuration("experts", "deepseek_v3", 6, ("--kv-cache-dtype=fp8",), num_threads=2),
    Configuration("no-prefix-caching", "mistral", 6, ("--no-enable-prefix-caching",)),
    Configuration("draft-model", "llama", 5, (DRAFT_MODEL,)),
    Configuration("images", "qwen2_5_vl", 5, mix=workload.IMAGES),
    Configuration("traced-images", "llava", 2, ("--mm-processor-cache-gb=0",), workload.IMAGES),
    Configuration("encoder", "bert_embed", 4, mix=workload.POOLING),
    Configuration("pooling-decoder", "qwen3_embed", 3, mix=workload.POOLING),
    Configuration("tp", "qwen3_5_text", 6, ("-tp=2", *STORE)),
    Configuration("pp", "llama", 5, ("-pp=2",)),
    Configuration("dp", "llama", 4, ("-dp=2", "--api-server-count=2")),
    Configuration("dp-ep", "qwen3_moe", 2, ("-dp=2", "--enable-expert-parallel")),
]


def write_model(directory: Path, name: str) -> Path:
    """Write a tiny model with random weights, unless it is there already."""
    if (directory / name).exists():
        return directory / name
    from tests.support import tiny, tiny_pooling, tiny_vision  # They import torch.

    if name in tiny.FAMILIES:
        return tiny.write_checkpoint(directory / name, name)
    if name in tiny_vision.FAMILIES:
        return tiny_vision.write_checkpoint(directory / name, name)
    return tiny_pooling.tiny_pooling_model(directory / name, name)
