"""A GPU's limits, our kernels against torch's, and a dummy 8B model under load and after a kill."""

import argparse
import asyncio
import json
import multiprocessing
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from measure import Trial, measure
from own_server import STOKER, serving
from servers import HOST, free_port, running, wait_until_healthy
from tokenizers import Tokenizer, models
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention
from workloads import Workload

from stoker.config import DeviceConfig
from stoker.errors import StokerError
from stoker.ops import open_device
from stoker.ops.interface import Batch, BlockTable, Draw, Layout, Ops, PagedKV
from stoker.pulse import Pulse


class Sizes(NamedTuple):
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    vocab: int
    context: int
    streams: int
    output: int
    repeats: int  # Of a kernel in one graph. Matrices are as many, so that no cache holds them.
    dtype: str

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def bytes_for_a_token(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return 2 * self.hidden * (self.layers * (attention + 3 * self.mlp) + self.vocab)


LLAMA_8B = Sizes(32, 4096, 14336, 32, 8, 128256, 4096, 64, 256, 8, "bfloat16")
REHEARSAL = Sizes(1, 64, 64, 2, 1, 300, 32, 2, 6, 1, "float16")


class Bench:
    def __init__(self, sizes: Sizes, device: DeviceConfig) -> None:
        self.sizes, self.ops = sizes, open_device(device)
        self.ops.card.open()
        self.ops.start(Pulse())

    def noise(self, *shape: int) -> Tensor:
        dtype = getattr(torch, self.sizes.dtype)
        return torch.randn(shape, dtype=dtype, device=self.ops.card.device)

    def seconds(self, work: Callable[[int], Tensor], *, graph: bool = True) -> float:
        """The best of a few, for one call. `work` is told which of the repeats it is."""
        ops, repeats, times = self.ops, self.sizes.repeats, []

        def step() -> Tensor:
            return [work(i) for i in range(repeats)][-1]

        run = ops.record(step)[1] if graph else step
        for _ in range(min(5, 2 * repeats)):
            ops.card.download(self.noise(1)).wait()
            began = time.perf_counter()
            ops.card.download(run().flatten()[:1]).wait()
            times.append(time.perf_counter() - began)
        return min(times) / repeats

    def limits(self) -> tuple[float, float]:
        side = 2 * self.sizes.hidden
        square, source = self.noise(side, side), self.noise(8, side, side)
        target = torch.empty_like(source)
        bandwidth = 2 * source.nbytes / self.seconds(lambda _: target.copy_(source))
        return bandwidth, 2 * side**3 / self.seconds(lambda _: square @ square)

    def products(self, ops: Ops, kind: str, rows: int) -> tuple[float, float, int, int]:
        """Our time and torch's in 16 bits, and the bytes and operations of ours."""
        sizes = self.sizes
        layout = Layout(2 * sizes.mlp, sizes.hidden, kind, dtype=sizes.dtype)
        floats, x = self.noise(sizes.repeats, *layout[:2]), self.noise(rows, sizes.hidden)
        matrices, rows_of_one = ops.matrices([layout] * sizes.repeats), floats[0].cpu()
        for matrix in matrices:
            ops.fill(matrix, 0, rows_of_one)
        ops.card.settle()
        ours = self.seconds(lambda i: ops.linear(x, matrices[i]))
        theirs = self.seconds(lambda i: linear(x, floats[i]))
        return ours, theirs, ops.matrix_bytes(layout), 2 * rows * floats[0].numel()

    def attention(self, streams: int, rows: int) -> tuple[float, float, int, int]:
        """Torch's keys are contiguous, and it does not store the new ones."""
        sizes, ops, context = self.sizes, self.ops, self.sizes.context
        kind, blocks = PagedKV(sizes.kv_heads, sizes.head_dim), context // 16
        caches = [
            ops.cache(kind, 0, streams * blocks, 16, sizes.dtype) for _ in range(sizes.repeats)
        ]
        for cache in caches:
            cache.data.normal_()
        positions = torch.arange(context - rows, context).repeat(streams)
        steps, table = torch.arange(streams + 1), torch.randperm(streams * blocks)
        positions, starts, table, firsts = (
            ops.card.upload(x.int()) for x in (positions, steps * rows, table, steps[:-1] * blocks)
        )
        batch = Batch(positions, positions, positions, starts, {0: BlockTable(table, firsts)})
        q, new = (self.noise(streams * rows, n * sizes.head_dim) for n in (sizes.heads, kind.heads))
        ours = self.seconds(lambda i: ops.attention(q, new, new, caches[i], batch, 0.1))

        queries = self.noise(streams, sizes.heads, rows, sizes.head_dim)
        kv = self.noise(sizes.repeats, 2, streams, kind.heads, context, sizes.head_dim)

        def by_torch(i: int) -> Tensor:
            return scaled_dot_product_attention(
                queries, *kv[i], is_causal=rows > 1, enable_gqa=True
            )

        times = []
        for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
            try:
                with sdpa_kernel(backend):
                    times.append(self.seconds(by_torch))
            except RuntimeError as error:
                print(f"Torch has no {backend.name} here: {str(error)[:80]}", file=sys.stderr)
        operations = 4 * q.numel() * (context - rows // 2)
        return ours, min(times, default=float("nan")), kv[0].nbytes, operations

    def sampling(self, rows: int) -> tuple[float, float, int, int]:
        logits, draws = 3 * self.noise(rows, self.sizes.vocab), [Draw(top_p=0.95, top_k=40)] * rows
        ours = self.seconds(
            lambda _: self.ops.draw(logits, draws, (), False, True).tokens, graph=False
        )
        return (
            ours,
            self.seconds(lambda _: logits.float().sort().values, graph=False),
            logits.nbytes,
            0,
        )


def kernels(sizes: Sizes, device: DeviceConfig) -> float:
    """Gives the bandwidth."""
    bench, fixed = (
        Bench(sizes, device),
        open_device(DeviceConfig(kind=device.kind, kernels=device.kernels, invariant=True)),
    )
    bandwidth, peak = bench.limits()
    rates = f"copies {bandwidth / 1e9:,.0f} GB/s, and multiplies at {peak / 1e12:,.0f} Top/s"
    print(f"{bench.ops.description} {rates}\n")
    print("| Kernel | µs | Of torch's speed | Of bandwidth | Of peak |\n|---|--:|--:|--:|--:|")

    def show(name: str, ours: float, theirs: float, read: int, operations: int) -> None:
        shares = theirs / ours, read / ours / bandwidth, operations / ours / peak
        print(f"| {name} | {ours * 1e6:,.0f} |", *(f"{each:.0%} |" for each in shares), flush=True)

    for rows in (1, sizes.streams, sizes.context):
        show(f"invariant product, {rows} rows", *bench.products(fixed, sizes.dtype, rows))
        for kind in ("int8", "int4"):
            show(f"{kind} product, {rows} rows", *bench.products(bench.ops, kind, rows))
    for streams, rows in ((1, 1), (sizes.streams, 1), (1, sizes.context)):
        show(f"attention, {streams} x {rows} at {sizes.context}", *bench.attention(streams, rows))
    for rows in (1, sizes.streams):
        show(f"top-k and top-p against a sort, {rows} rows", *bench.sampling(rows))
    return bandwidth


def write_model(folder: Path, sizes: Sizes) -> None:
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
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{number}": number for number in range(sizes.vocab)}
    Tokenizer(models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def under_load(folder: Path, sizes: Sizes, flags: list[str], bandwidth: float) -> None:
    workloads = {
        "single": Workload(3, 1, 32, sizes.output),
        "batch": Workload(2 * sizes.streams, sizes.streams, sizes.context // 32, sizes.output),
        "long": Workload(8, 4, sizes.context, 2, counts_prompt=True),
    }
    print("\n| Server | Workload | Tokens/s | First token, ms | Per token, ms | Of bandwidth |")
    print("|---|---|--:|--:|--:|--:|")
    servers = {"Stoker": [*STOKER, "serve", str(folder), *flags]}
    if shutil.which("vllm"):
        servers["vLLM"] = ["vllm", "serve", str(folder), *flags[2:]]
    for name, command in servers.items():
        port = free_port()
        with running(shlex.join([*command, "--host", HOST, "--port", str(port)])) as process:
            wait_until_healthy(process, port)
            for title, workload in workloads.items():
                # The first repeat pays for compiles, and the median leaves it out.
                score = measure(
                    f"http://{HOST}:{port}", Trial(workload, sizes.vocab, 3, 120, title)
                )
                if not (score.rate and score.token_seconds and score.first_token_seconds):
                    raise StokerError(f"{name} did not finish {title} in time.")
                share = f"{sizes.bytes_for_a_token / score.token_seconds / bandwidth:.0%}"
                print(
                    f"| {name} | {title} | {score.rate:,.0f} "
                    f"| {score.first_token_seconds * 1e3:,.0f} "
                    f"| {score.token_seconds * 1e3:.2f} | {share * (title == 'single')} |",
                    flush=True,
                )


async def pause(folder: Path, sizes: Sizes, flags: list[str]) -> None:
    body = {"prompt": [1] * 8, "max_tokens": sizes.output, "ignore_eos": True, "stream": True}
    async with serving(str(folder), *flags) as server:
        ready, worker, times = time.monotonic() - server.began, await server.worker(), []
        async with server.session.post(
            "/v1/completions", json=body | {"return_token_ids": True}
        ) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    times += [time.monotonic()] * len(
                        json.loads(line[6:])["choices"][0]["token_ids"]
                    )
                    if worker and len(times) >= 2:
                        worker.kill()
                        worker = None
        await server.wait_for("Serving again")
    if len(times) != sizes.output:
        raise StokerError(f"The stream had {len(times)} tokens of {sizes.output}.")
    longest = max(b - a for a, b in pairwise(times))
    print(f"\nReady in {ready:.1f} s. A killed worker paused its stream for {longest:.2f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny, on the CPU: the figures mean nothing"
    )
    rehearse = parser.parse_args().rehearse
    sizes = REHEARSAL if rehearse else LLAMA_8B
    device = DeviceConfig(kind="cpu", kernels="triton") if rehearse else DeviceConfig(kind="cuda")
    if rehearse:
        os.environ["STOKER_CPU_KERNELS"] = "triton"
    flags = ["--device", device.kind, "--load-format", "dummy", "--gpu-memory-utilization", "0.85"]
    # In a process of its own, whose end leaves the whole card to the servers.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        bandwidth = pool.submit(kernels, sizes, device).result()
    with tempfile.TemporaryDirectory() as name:
        write_model(folder := Path(name), sizes)
        asyncio.run(pause(folder, sizes, flags))
        under_load(folder, sizes, flags, bandwidth)


if __name__ == "__main__":
    try:
        main()
    except StokerError as error:
        sys.exit(str(error))
