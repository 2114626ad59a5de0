"""How many real JSON schemas a server accepts, and whether its replies are valid under them.

Give it a directory of `.json` schemas, such as JSONSchemaBench's `data`. `jsonschema` validates
each reply that ends as a success, and the script exits with 1 if one is not valid.
"""

import argparse
import asyncio
import json
import random
import sys
from collections import Counter, defaultdict
from pathlib import Path

from jsonschema import validators
from own_server import Server, serving
from referencing import Registry

STREAMS = 16
PROMPT = "Write a short example in JSON."
CLOSERS = ('"', "]", "}", ",")
OUTCOMES = ("valid", "INVALID", "rejected", "length", "refused", "failed")


async def closing_bias(server: Server, strength: float) -> dict[int, float]:
    """A logit bias towards the tokens that close JSON values, so that more replies finish."""
    if not strength:
        return {}
    bias = {}
    for closer in CLOSERS:
        body = {"prompt": closer, "add_special_tokens": False}
        async with server.session.post("/tokenize", json=body, raise_for_status=True) as response:
            bias[(await response.json())["tokens"][-1]] = strength
    return bias


async def outcome_of(server: Server, schema: dict, fields: dict) -> tuple[str, str]:
    """Return one of `OUTCOMES` and its reason. "rejected" means by the server's final check."""
    body = fields | {
        "messages": [{"role": "user", "content": PROMPT}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    }
    async with server.session.post("/v1/chat/completions", json=body) as response:
        reply = await response.json()
    if response.status != 200:
        message = reply["error"]["message"]
        if message.startswith("The answer"):
            return "rejected", message
        return "refused" if response.status == 400 else "failed", message
    (choice,) = reply["choices"]
    if choice["finish_reason"] != "stop":
        return "length", ""
    validator = validators.validator_for(schema)(schema, registry=Registry())
    error = next(validator.iter_errors(json.loads(choice["message"]["content"])), None)
    return ("INVALID", error.message) if error else ("valid", "")


async def measure(args: argparse.Namespace) -> bool:
    files = sorted(args.directory.rglob("*.json"))
    sample = random.Random(args.seed).sample(files, min(args.count, len(files)))
    counts = defaultdict[str, Counter[str]](Counter)
    async with serving(args.model, "--max-model-len", str(args.max_tokens + 128)) as server:
        fields = {"max_tokens": args.max_tokens, "seed": args.seed, "temperature": 1.0}
        fields["logit_bias"] = await closing_bias(server, args.closing_bias)

        async def work() -> None:
            while sample:
                file = sample.pop()
                outcome, reason = await outcome_of(server, json.loads(file.read_bytes()), fields)
                for subset in (file.parent.name, "all"):
                    counts[subset][outcome] += 1
                if reason:
                    print(
                        f"{outcome}: {file.relative_to(args.directory)}: {reason[:300]}", flush=True
                    )

        await asyncio.gather(*(work() for _ in range(STREAMS)))
    print(f"{'':20}{'schemas':>10}", *(f"{outcome:>9}" for outcome in OUTCOMES))
    for subset, count in sorted(counts.items()):
        print(f"{subset:20}{count.total():10}", *(f"{count[outcome]:9}" for outcome in OUTCOMES))
    return not counts["all"]["INVALID"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument(
        "--closing-bias",
        type=float,
        default=0,
        help="a logit bias for quotes, commas and closing brackets, so that more replies finish",
    )
    sys.exit(0 if asyncio.run(measure(parser.parse_args())) else 1)


if __name__ == "__main__":
    main()
