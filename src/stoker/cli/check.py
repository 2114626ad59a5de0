"""`stoker check`: run the preflight checks and print the memory plan, without serving."""

import msgspec

from stoker.args.flags import CHECK_FLAGS, JSON_OUTPUT
from stoker.cli.help import find_help_topic, format_command_help
from stoker.cli.serve import configure
from stoker.config import Config
from stoker.ipc.model_info import MemoryPlan, PoolingInfo
from stoker.logs import format_bytes

DESCRIPTION = """\
Usage: stoker check MODEL [--json] [--device-memory SIZE] [flags of stoker serve]

Runs the checks that stoker serve runs before it loads weights, and prints the memory plan. It needs
only the model's config.json, says what it could not check, and downloads no weights."""

FORMAT_VERSION = 1


def main(argv: list[str]) -> int:
    if not argv or find_help_topic(argv) is not None:
        print(format_command_help(DESCRIPTION, CHECK_FLAGS))
        return 0
    args = configure(argv, command_flags=CHECK_FLAGS)

    from stoker.supervisor.check import check

    model_info, plan, checks = check(args.config)
    format_report = _format_json if args.values.get(JSON_OUTPUT) else _format_table
    print(format_report(args.config, plan, model_info.pooling, checks))
    return 0


def _memory_by_use(plan: MemoryPlan) -> dict[str, int]:
    """Return one rank's memory in bytes, by the column or key that shows it."""
    return {
        "weights": plan.weight_bytes,
        **({"lora": plan.lora_bytes} if plan.lora_bytes else {}),
        "cache": plan.kv_cache_bytes,
        "activations": plan.activation_bytes,
        "runtime": plan.runtime_bytes,
        "headroom": plan.memory_bytes - plan.used_bytes,
        "memory": plan.memory_bytes,
    }


def _format_json(
    config: Config, plan: MemoryPlan, pooling: PoolingInfo | None, checks: dict[str, str]
) -> str:
    sizes = {f"{name}_bytes": count for name, count in _memory_by_use(plan).items()}
    report = {
        "format_version": FORMAT_VERSION,
        "model": config.model.name,
        "tasks": pooling.tasks if pooling else ["generate"],
        "output_size": pooling.dimensions or pooling.output_size if pooling else None,
        "dtype": plan.dtype,
        "quantization": plan.quantization,
        "parameters": plan.num_parameters,
        "max_model_len": plan.max_model_len,
        "max_num_batched_tokens": plan.max_num_batched_tokens,
        "cache_tokens": plan.kv_cache_tokens,
        "cache_bytes_per_token": plan.bytes_per_token,
        "cache_bytes_per_request": plan.fixed_bytes_per_request,
        "full_length_requests": plan.max_concurrency,
        "ranks": [{"rank": rank} | sizes for rank in range(config.parallel.world_size_across_dp)],
        "checks": checks,
    }
    return msgspec.json.format(msgspec.json.encode(report)).decode()


def _format_table(
    config: Config, plan: MemoryPlan, pooling: PoolingInfo | None, checks: dict[str, str]
) -> str:
    parts = _memory_by_use(plan)
    last_rank = config.parallel.world_size_across_dp - 1
    ranks = f"0-{last_rank}" if last_rank else "0"
    precision = plan.quantization or plan.dtype
    return "\n".join(
        [
            f"{config.model.name}: {plan.num_parameters:,} parameters in {precision}",
            "",
            *(f"  {name:<24}{result}" for name, result in checks.items()),
            "",
            "  rank" + "".join(f"{name:>13}" for name in parts),
            f"{ranks:>6}" + "".join(f"{format_bytes(count):>13}" for count in parts.values()),
            "",
            *([_describe_pooling(pooling)] if pooling else []),
            *_describe_capacity(plan),
        ]
    )


def _describe_pooling(pooling: PoolingInfo) -> str:
    size = pooling.dimensions or pooling.output_size
    unit = "label" if pooling.labels else "dimension"
    return f"It pools, for {' and '.join(pooling.tasks)}, with {size:,} {unit}{'s' * (size > 1)}."


def _describe_capacity(plan: MemoryPlan) -> list[str]:
    if not plan.kv_cache_groups:
        return [
            f"It has no KV cache. An input may have {plan.max_model_len:,} tokens, and a step "
            f"{plan.max_num_batched_tokens:,}."
        ]
    capacity = (
        f"The KV cache holds {plan.kv_cache_tokens:,} tokens at {plan.bytes_per_token:,} bytes each"
    )
    if plan.fixed_bytes_per_request:
        capacity += f", and {format_bytes(plan.fixed_bytes_per_request)} more for each request"
    return [
        f"{capacity}.",
        f"Maximum concurrency for {plan.max_model_len:,} tokens per request: "
        f"{plan.max_concurrency:,}.",
    ]
