"""The configurations of the server that a run goes through."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from chaos_run import workload
from tests.support import script
from tests.support.kv_transfer import nixl_flags

# A small KV cache and small steps bring preemption, eviction and chunking into play. A request of
# full length needs every block.
MAX_MODEL_LEN = 512
BLOCK_SIZE = 16
SMALL = (
    f"--max-model-len={MAX_MODEL_LEN}",
    f"--num-gpu-blocks-override={MAX_MODEL_LEN // BLOCK_SIZE}",
    "--max-num-batched-tokens=128",
    "--max-num-seqs=16",
)
# In a flag, MODEL, STORE and ADAPTERS stand for the directories of those.
MEMORY_TIER = "--kv-offloading-size=0.001"
STORE = ("--kv-store=STORE", "--kv-store-size=4M", MEMORY_TIER)
DRAFT_MODEL = "--speculative-config=" + json.dumps({"model": "MODEL", "num_speculative_tokens": 3})
LORA: tuple[str, ...] = (
    "--enable-lora",
    "--max-loras=2",
    "--lora-modules",
)  # Fewer slots than adapters.
LORA += tuple(f"{name}=ADAPTERS/{name}" for name in workload.ADAPTER_NAMES)


@dataclass(frozen=True)
class Configuration:
    """A model and flags, the requests that suit them, and their share of a run's faults."""

    name: str
    model: str  # A tiny model's name in tests/support.
    share: int
    flags: tuple[str, ...] = ()
    mix: workload.Mix = workload.TEXT
    num_threads: int = 1
    has_monitors: bool = False  # Whether it sends KV cache events and traces.
    is_disaggregated: bool = False  # Whether it is a decode server, and a second one prefills.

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
            "store": MEMORY_TIER in self.flags or self.is_disaggregated,
            "disk": STORE[0] in self.flags,
            "transfer": self.is_disaggregated,
            "monitors": self.has_monitors,
            "grammar": self.mix is workload.AGENT,
            "image helper": self.model == "llava",
            "two API servers": "--api-server-count=2" in self.flags,
        }
        return frozenset(part for part, is_there in has_part.items() if is_there)

    def command_lines(
        self, model: Path, store_directory: Path, adapter_directory: Path
    ) -> list[list[str]]:
        """The arguments of `stoker serve` for each server, of which the first answers clients."""
        flags = [*(() if self.is_encoder else SMALL), *self.flags]
        if "grammar" in self.parts:
            flags += script.FLAGS[: script.FLAGS.index("--api-key")]
        paths = {
            "MODEL": str(model),
            "STORE": str(store_directory),
            "ADAPTERS": str(adapter_directory),
        }
        line = [
            str(model),
            *(re.sub("|".join(paths), lambda m: paths[m[0]], each) for each in flags),
        ]
        if self.is_disaggregated:
            prefill = [*line, *nixl_flags("kv_producer"), "--kv-offloading-size=0.004"]
            return [[*line, *nixl_flags("kv_consumer")], prefill]
        return [line]


# The slowest come first, so that none is left to run alone at the end.
CONFIGURATIONS = [
    Configuration("store", "llama", 8, (*STORE, "--api-server-count=2")),
    Configuration("recurrent", "qwen3_next", 12),
    Configuration("tp", "qwen3_5_text", 5, ("-tp=2", *STORE)),
    Configuration("adapters", "llama", 5, ("--api-server-count=2", *LORA), workload.ADAPTERS),
    Configuration("dense", "llama", 14),
    Configuration("sliding-window", "gemma3_text", 11, ("--async-scheduling",)),
    Configuration("agents", "qwen3", 2, STORE, workload.AGENT),
    Configuration("pp", "llama", 4, ("-pp=2",)),
    Configuration("dp", "llama", 3, ("-dp=2", "--api-server-count=2")),
    Configuration("disaggregated", "llama", 3, mix=workload.SPLIT, is_disaggregated=True),
    Configuration("monitored", "llama", 6, has_monitors=True),
    Configuration("experts", "deepseek_v3", 5, ("--kv-cache-dtype=fp8",), num_threads=2),
    Configuration("dp-ep", "qwen3_moe", 1, ("-dp=2", "--enable-expert-parallel")),
    Configuration("traced-images", "llava", 1, ("--mm-processor-cache-gb=0",), workload.IMAGES),
    Configuration("no-prefix-caching", "mistral", 7, ("--no-enable-prefix-caching",)),
    Configuration("draft-model", "llama", 5, (DRAFT_MODEL,)),
    Configuration("images", "qwen2_5_vl", 4, mix=workload.IMAGES),
    Configuration("encoder", "bert_embed", 5, mix=workload.POOLING),
    Configuration("pooling-decoder", "qwen3_embed", 4, mix=workload.POOLING),
]


def write_adapters(directory: Path, model: Path) -> None:
    """Write the adapters that `LORA` names."""
    from tests.support.adapters import write_adapter  # It imports torch.

    for seed, name in enumerate(workload.ADAPTER_NAMES):
        saved = ["norm", "lm_head"] if seed == 0 else None
        write_adapter(directory / name, model, seed, modules_to_save=saved)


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
