"""`stoker check`: the pre-flight checks and the memory plan, without serving."""

import msgspec

from stoker.cli.numbers import integer
from stoker.cli.rows import BadValue
from stoker.config import Config
from stoker.errors import UsageError
from stoker.logs import size
from stoker.messages import MemoryPlan

HELP = """\
Usage: stoker check MODEL [--json] [--device-memory SIZE] [flags of stoker serve]

Runs what stoker serve runs before it reads a weight, and prints the memory plan. It needs only the
model's config.json, says what it could not check, and downloads no weights.

  --json                 Print JSON
  --device-memory SIZE   Plan for a device of this size, such as 80G"""

FORMAT_VERSION = 1


def split_own_flags(words: list[str]) -> tuple[list[str], bool, int | None]:
    """The words that `serve` would take, whether to print JSON, and the device's memory."""
    rest, as_json, memory = [], False, None
    remaining = iter(words)
    for word in remaining:
        name, attached, value = word.partition("=")
        if name == "--json":
            as_json = True
        elif name.replace("_", "-") == "--device-memory":
            value = value if attached else next(remaining, "")
            try:
                memory = integer(1 << 20).read(value.removesuffix("B").removesuffix("i"))
            except BadValue as error:
                raise UsageError(f"--device-memory: {error}", "Give a size such as 80G.") from None
        else:
            rest.append(word)
    return rest, as_json, memory


def run(config: Config, as_json: bool, memory: int | None) -> int:
    from stoker.supervisor.check import check

    device = msgspec.structs.replace(config.device, memory=memory)
    plan, checks = check(msgspec.structs.replace(config, device=device))
    print((_json if as_json else _table)(config, plan, checks))
    return 0


def _parts(plan: MemoryPlan) -> dict[str, int]:
    return {
        "weights": plan.weights,
        "cache": plan.cache,
        "activations": plan.activations,
        "runtime": plan.runtime,
        "headroom": plan.memory - plan.used,
        "memory": plan.memory,
    }


def _json(config: Config, plan: MemoryPlan, checks: dict[str, str]) -> str:
    sizes = {f"{name}_bytes": count for name, count in _parts(plan).items()}
    report = {
        "format_version": FORMAT_VERSION,
        "model": config.model.name,
        "dtype": plan.dtype,
        "quantization": plan.quantization,
        "parameters": plan.parameters,
        "max_model_len": plan.max_len,
        "max_num_batched_tokens": plan.step_tokens,
        "cache_tokens": plan.cache_tokens,
        "cache_bytes_per_token": plan.token_bytes,
        "cache_bytes_per_request": plan.fixed_bytes,
        "full_length_requests": plan.full_requests,
        "ranks": [{"rank": rank} | sizes for rank in range(config.parallel.ranks)],
        "checks": checks,
    }
    return msgspec.json.format(msgspec.json.encode(report)).decode()


def _table(config: Config, plan: MemoryPlan, checks: dict[str, str]) -> str:
    parts, model, last = _parts(plan), config.model.name, config.parallel.ranks - 1
    ranks = f"0-{last}" if last else "0"
    return "\n".join(
        [
            f"{model}: {plan.parameters:,} parameters in {plan.quantization or plan.dtype}",
            "",
            *(f"  {name:<24}{result}" for name, result in checks.items()),
            "",
            "  rank" + "".join(f"{name:>13}" for name in parts),
            f"{ranks:>6}" + "".join(f"{size(count):>13}" for count in parts.values()),
            "",
            f"The cache holds {plan.cache_tokens:,} tokens at {plan.token_bytes:,} bytes each"
            + (
                f", and {size(plan.fixed_bytes)} more for each request. "
                if plan.fixed_bytes
                else ". "
            )
            + f"Full-length requests ({plan.max_len:,} tokens) that fit at once: "
            f"{plan.full_requests:,}.",
        ]
    )
