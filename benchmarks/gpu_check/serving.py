"""A server of an 8B model with dummy weights: with its worker killed, and under load."""

import asyncio
import json
import math
import os
import shlex
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from measure import Trial, measure
from own_server import STOKER, Server, serving
from servers import HOST, free_port, running, wait_until_healthy
from tokenizers import Tokenizer, models
from workloads import Workload

from gpu_check import CaseFailed, Figures
from gpu_check.bench import Bench
from gpu_check.sizes import Sizes
from gpu_check.timing import measure_limits

FLAGS = ["--load-format", "dummy", "--gpu-memory-utilization", "0.85"]
GREEDY = {"prompt": [*range(1, 9)], "temperature": 0, "ignore_eos": True, "return_token_ids": True}


def recovery(sizes: Sizes) -> Figures:
    """A stream survives its worker's death, and the new worker maps the weights over IPC."""
    with _dummy_model(sizes) as directory:
        return asyncio.run(_recovery(directory, sizes))


async def _recovery(directory: str, sizes: Sizes) -> Figures:
    async with serving(directory, *FLAGS, *_device_flags(sizes)) as server:
        ready = time.monotonic() - server.began
        before = await _answer(server)
        arrivals = await _stream_through_a_kill(server, sizes.long_output)
        await server.wait_for("Serving again")
        if (after := await _answer(server)) != before:
            raise CaseFailed(f"The first worker answered {before}, and the second {after}.")
        if "load the weights again" in server.log:
            raise CaseFailed("The weights were not shared, so the new worker loaded them again.")
    pause = max(later - earlier for earlier, later in pairwise(arrivals))
    return {"ready_seconds": round(ready, 1), "pause_seconds": round(pause, 2)}


async def _answer(server: Server) -> list[int]:
    body = GREEDY | {"max_tokens": 4, "logprobs": 0}
    async with server.session.post("/v1/completions", json=body) as reply:
        if reply.status != 200:
            raise CaseFailed(f"The server answered {reply.status}: {await reply.text()}")
        (choice,) = (await reply.json())["choices"]
    logprobs = choice["logprobs"]["token_logprobs"]
    if len(logprobs) != 4 or not all(each is not None and math.isfinite(each) for each in logprobs):
        raise CaseFailed(f"Four tokens were asked for, and their logprobs are {logprobs}.")
    return choice["token_ids"]


async def _stream_through_a_kill(server: Server, tokens: int) -> list[float]:
    """Streams a reply, kills the worker at its first token, and returns the arrival times."""
    body, worker = GREEDY | {"max_tokens": tokens, "stream": True}, await server.worker()
    arrivals: list[float] = []
    async with server.session.post("/v1/completions", json=body) as reply:
        async for line in reply.content:
            if not line.startswith(b"data: {"):
                continue
            if "error" in (event := json.loads(line[6:])):
                raise CaseFailed(f"The stream ended with {event['error']}.")
            ids = event["choices"][0]["token_ids"]
            if ids and not arrivals:
                worker.kill()
            arrivals += [time.monotonic()] * len(ids)
    if len(arrivals) != tokens:
        raise CaseFailed(f"The stream had {len(arrivals)} tokens of {tokens}.")
    if "Serving again" not in server.log:
        raise CaseFailed("The stream ended before the worker was replaced, so it shows nothing.")
    return arrivals


def under_load(sizes: Sizes, server: str) -> Figures:
    """Throughput and latency of one server on each workload in turn."""
    most_streams, short_prompt = 4 * sizes.streams, sizes.context // 32
    workloads = {
        "single": Workload(2, 1, 32, sizes.output),
        "batch": Workload(sizes.streams, sizes.streams, short_prompt, sizes.output),
        "large_batch": Workload(most_streams, most_streams, short_prompt, sizes.output),
        "long": Workload(8, 4, sizes.context, 2, counts_prompt=True),
    }
    bandwidth = measure_limits(Bench(sizes)).bandwidth
    port, figures = free_port(), {}
    with _dummy_model(sizes) as directory:
        command = ["serve", directory, *FLAGS, "--host", HOST, "--port", str(port)]
        command += ["--max-num-seqs", str(most_streams)]
        if server == "vLLM":
            command = ["vllm", *command]
        else:
            command = [*STOKER, *command, *_device_flags(sizes)]
        with running(shlex.join(command)) as process:
            wait_until_healthy(process, port)
            for name, workload in workloads.items():
                # The first repeat pays for compiles, and the median leaves it out.
                score = measure(f"http://{HOST}:{port}", Trial(workload, sizes.vocab, 3, 120, name))
                if not (score.rate and score.token_seconds and score.first_token_seconds):
                    raise CaseFailed(f"{server} did not finish the workload {name} in time.")
                figures[f"{name}_tokens_per_s"] = round(score.rate)
                figures[f"{name}_ttft_ms"] = round(score.first_token_seconds * 1e3)
                figures[f"{name}_tpot_ms"] = round(score.token_seconds * 1e3, 2)
                print(figures, flush=True)  # Kept in the log if a later workload fails.
    bytes_per_second = sizes.bytes_for_a_token / (figures["single_tpot_ms"] / 1e3)
    return figures | {"single_of_bandwidth": round(bytes_per_second / bandwidth, 2)}


def _device_flags(sizes: Sizes) -> list[str]:
    if not sizes.rehearsal:
        return ["--device", "cuda"]
    os.environ["STOKER_CPU_KERNELS"] = "triton"
    return ["--device", "cpu"]


@contextmanager
def _dummy_model(sizes: Sizes) -> Iterator[str]:
    """A model directory with a config and a tokenizer, and no weights."""
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": sizes.layers,
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.mlp,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "vocab_size": sizes.vocab,
        "max_position_embeddings": 2 * sizes.context,
        "tie_word_embeddings": False,
        "torch_dtype": sizes.dtype,
    }
    words = {f"w{number}": number for number in range(sizes.vocab)}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text(json.dumps(config))
        Tokenizer(models.WordLevel(words, "w0")).save(f"{directory}/tokenizer.json")
        tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast"}
        Path(directory, "tokenizer_config.json").write_text(json.dumps(tokenizer))
        yield directory
