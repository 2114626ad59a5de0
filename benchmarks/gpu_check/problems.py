"""For every kernel, a function that builds a call of it on random inputs of a given shape."""

import functools
import math
import random
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_check.bench import Bench
from stoker.intmath import ceil_div
from stoker.ops.interface import (
    UNSEEN,
    BlockTable,
    ConvSpec,
    EncoderAttentionSpec,
    ForwardBatch,
    GatedDeltaWeights,
    IndexSpec,
    KVSpec,
    LinearAttentionSpec,
    LogprobRequest,
    LoraFormat,
    LoraRows,
    MatrixFormat,
    MLASpec,
    Ops,
    RecurrentSpec,
    RoutingConfig,
    SamplingMetadata,
    StateSlots,
    TokenTable,
)
from stoker.ops.interface.quantization import MXFP4, NVFP4, QuantSpec
from stoker.ops.reference import fp8
from stoker.ops.reference.quantization import encode_scales
from stoker.ops.reference.storage import PackedMatrices
from tests.support import layer_programs
from tests.support.encoder_batch import make_encoder_batch

BLOCK_SIZE = 16
FLOAT32_TOLERANCE = 1e-4
# As checkpoints store them. int8 and int4 are the formats of --quantization.
QUANT_SPECS = {
    "fp8": QuantSpec("fp8", 128, panel_scales=True),
    "gptq": QuantSpec("int4", 128, "float16", has_zeros=True, act_order=True),
    "nvfp4": NVFP4,
    "mxfp4": MXFP4,
}


class Problem(NamedTuple):
    """An operation and its inputs. `run` takes a back end and the arguments, and is idempotent."""

    run: Callable[..., Tensor | tuple[Tensor, ...]]
    arguments: tuple[Any, ...]
    capturable: bool = True
    tolerance: float | None = None  # In place of the bench's.


def _call(name: str, *arguments: Any) -> Problem:
    return Problem(lambda ops, *values: getattr(ops, name)(*values), arguments)


def rms_norm(bench: Bench, rows: int, width: int, size: int) -> Problem:
    return _call("rms_norm", bench.randn(rows, width), bench.randn(size).float(), 1e-5)


def layer_norm(bench: Bench, rows: int, width: int) -> Problem:
    weight, bias = bench.randn(width).float(), bench.randn(width).float()
    return _call("layer_norm", bench.randn(rows, width) + 1, weight, bias, 1e-6)


def activation(bench: Bench, rows: int, width: int, kind: str) -> Problem:
    gate, up = bench.randn(rows, 2 * width).chunk(2, dim=1)
    return _call("activate", gate, kind, up)


def rope(bench: Bench, rows: int, heads: int, head_dim: int) -> Problem:
    def run(ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        return ops.apply_rope(x.clone(), head_dim, 0, angles, False)  # It works in place.

    frequencies = bench.device.upload(5e5 ** -(torch.arange(0, head_dim, 2) / head_dim))
    angles = bench.ops.cos_sin(bench.ints(range(rows)), frequencies, 1.0)
    return Problem(run, (bench.randn(rows, heads * head_dim), angles))


def encoder_attention(
    bench: Bench, rows: int, heads: int, head_dim: int, window: int = 0, reach: int = 0
) -> Problem:
    lengths = _text_lengths(rows)
    bias = bench.randn(heads, 2 * reach + 1).float() if reach else None
    spec = EncoderAttentionSpec(heads, head_dim, window, bias)
    q, k, v = bench.randn(rows, 3 * heads * head_dim).chunk(3, dim=1)
    return _call("encoder_attention", q, k, v, spec, make_encoder_batch(lengths, bench.ints))


def reduce_rows(bench: Bench, rows: int, width: int, reduction: str) -> Problem:
    edges = list(accumulate(_text_lengths(rows), initial=0))
    starts, stops = bench.ints(edges[:-1]), bench.ints(edges[1:])
    problem = _call("reduce_rows", bench.randn(rows, width), starts, stops, reduction)
    return problem._replace(tolerance=FLOAT32_TOLERANCE)


def _text_lengths(rows: int) -> list[int]:
    """Eight uneven lengths that add up to `rows`."""
    edges = sorted(random.Random(0).sample(range(1, rows), 7))
    return [stop - start for start, stop in pairwise([0, *edges, rows])]


def row_program(bench: Bench, rows: int, layer: str, **shape: int) -> Problem:
    """The named function of `layer_programs`, compiled by each back end before any capture."""
    program, make_inputs = getattr(layer_programs, layer)(bench.dtype, **shape)
    compile_for = functools.cache(lambda ops: ops.compile_program(program))

    def run(ops: Ops, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(ops.run_program(compile_for(ops), inputs, rows))

    return Problem(run, tuple(map(bench.device.upload, make_inputs(rows))))


def matmul(
    bench: Bench, rows: int, inputs: int, outputs: int, weights: str | None = None
) -> Problem:
    return _call("linear", bench.randn(rows, inputs), _stack(bench, 1, inputs, outputs, weights))


def bmm(bench: Bench, rows: int, heads: int, inputs: int, outputs: int) -> Problem:
    return _call("bmm", bench.randn(rows, heads * inputs), _stack(bench, heads, inputs, outputs))


def routing(bench: Bench, rows: int, count: int, chosen: int, groups: int = 1) -> Problem:
    """Router logits with no near ties, which rounding could break either way."""
    places = bench.randn(rows, count, dtype=torch.float32).argsort(dim=1)
    logits = ((places - count // 2) / 64).to(bench.dtype)
    bias, rules = None, RoutingConfig(chosen, renormalize=True)
    if groups > 1:
        bias = bench.randn(count).float().round()
        rules = rules._replace(
            use_sigmoid=True,
            num_expert_groups=groups,
            topk_groups=groups // 2,
            routed_scaling_factor=2.5,
        )
    return _call("select_experts", logits, bias, rules)._replace(tolerance=FLOAT32_TOLERANCE)


def experts(
    bench: Bench, rows: int, count: int, chosen: int, hidden: int, width: int, weights: str | None
) -> Problem:
    """A fused MoE layer in which some experts get far more tokens than others."""
    scores = bench.randn(rows, count).float() + bench.randn(count).float()
    best, ids = scores.topk(chosen)
    gate_up = _stack(bench, count, hidden, 2 * width, weights)
    down = _stack(bench, count, width, hidden, weights)
    problem = _call(
        "fused_moe", bench.randn(rows, hidden), ids.int(), best.softmax(1), gate_up, down
    )
    return problem._replace(tolerance=2 * bench.tolerance)  # Four kernels round in turn.


def grouped_matmul(
    bench: Bench,
    rows: int,
    count: int,
    chosen: int,
    hidden: int,
    width: int,
    weights: str | None = None,
) -> Problem:
    """A matmul with an input for each of a token's experts, of which the first is not local."""
    ids = bench.randn(rows, count).float().topk(chosen).indices.int()
    stack = _stack(bench, count - 1, width, hidden, weights)
    return _call("grouped_linear", bench.randn(rows, chosen * width), ids, stack, 1)


def lora(bench: Bench, rows: int, inputs: int, outputs: int) -> Problem:
    """Two projections, whose rows use no adapter or one of several, of different ranks."""
    ranks = (8, 16, 64, 16)
    (slots,) = bench.ops.allocate_loras(
        [LoraFormat(inputs, (outputs, outputs // 4), len(ranks), max(ranks), bench.sizes.dtype)]
    )
    for (slot, rank), (part, size) in product(
        enumerate(ranks), enumerate(slots.format.out_features)
    ):
        a, b = torch.randn(rank, inputs) / inputs**0.5, torch.randn(size, rank) / rank**0.5
        bench.ops.load_lora(slots, slot, part, a.to(bench.dtype), b.to(bench.dtype), 0.5)
    row_slots = bench.ints([row % (len(ranks) + 1) - 1 for row in range(1, rows + 1)])

    def run(ops: Ops, base: Tensor, x: Tensor, slots: Any, row_slots: Tensor) -> Tensor:
        out = base.clone()
        ops.add_lora(out, x, slots, LoraRows(row_slots))
        return out

    base = bench.randn(rows, slots.format.part_offsets[-1])
    return Problem(run, (base, bench.randn(rows, inputs), slots, row_slots))


def _stack(
    bench: Bench, count: int, inputs: int, outputs: int, weights: str | None = None
) -> PackedMatrices:
    """Matrices of random stored values, whose outputs are about as large as their inputs."""
    dtype = bench.sizes.dtype
    if weights in QUANT_SPECS:
        layout = MatrixFormat(outputs, inputs, dtype, ((outputs, QUANT_SPECS[weights]),), dtype)
    else:
        layout = MatrixFormat(outputs, inputs, weights or dtype, dtype=dtype)
    stack = bench.ops.stack_matrices(bench.ops.allocate_matrices([layout] * count))
    (segment,) = stack.segments
    if segment.spec is None:
        segment.qweight.normal_(std=inputs**-0.5)
        return stack
    if segment.spec.qtype == "fp8":
        qweight = bench.randn(*segment.qweight.shape) * 32
        segment.qweight.copy_(qweight.to(torch.float8_e4m3fn).view(torch.uint8))
    else:
        segment.qweight.view(torch.uint8).random_(0, 256)
    scale = inputs**-0.5 / 2 ** (segment.spec.bits - 2)
    if segment.global_scales is not None:
        segment.global_scales.uniform_(scale / 200, scale / 50)
        scale = 100
    if segment.spec.is_fp4:
        scales = torch.empty(segment.scales.shape).uniform_(scale / 2, scale * 2)
        segment.scales.copy_(encode_scales(scales, segment.spec))
    else:
        segment.scales.uniform_(scale / 2, scale * 2)
    if segment.zeros is not None:
        segment.zeros.random_(-8, 8)
    if segment.perm is not None:
        segment.perm.copy_(bench.randn(count, inputs).argsort(dim=1))
    return stack


def attention(
    bench: Bench,
    heads: int,
    kv_heads: int,
    head_dim: int,
    keys: int,
    streams: int = 0,
    prompt: int = 0,
    window: int | None = None,
    cache: str | None = None,
    softcap: float = 0.0,
    has_sinks: bool = False,
) -> Problem:
    kind, widths = KVSpec(kv_heads, head_dim, window), [heads, kv_heads, kv_heads]
    kv_cache, batch = _paged(bench, kind, _position_ranges(keys, streams, prompt), cache)
    qkv = bench.randn(len(batch.input_ids), sum(widths) * head_dim)
    q, k, v = qkv.split([count * head_dim for count in widths], dim=1)
    # A sink near log(keys) takes a good share of the softmax.
    sinks = bench.randn(heads).float() + math.log(keys) if has_sinks else None
    return _call("attention", q, k, v, kv_cache, batch, _sharp_scale(head_dim), softcap, sinks)


def mla_attention(
    bench: Bench,
    heads: int,
    rank: int,
    rope: int,
    keys: int,
    streams: int = 0,
    prompt: int = 0,
    top_k: int = 0,
    cache: str | None = None,
) -> Problem:
    kv_cache, batch = _paged(
        bench, MLASpec(rank, rope), _position_ranges(keys, streams, prompt), cache
    )
    rows, chosen = len(batch.input_ids), None
    if top_k:
        future = torch.arange(keys, device=bench.device.torch_device) > batch.positions[:, None]
        scores = bench.randn(rows, keys).masked_fill(future, -math.inf)
        chosen = scores.topk(top_k).indices.sort().values.int()
    inputs = [bench.randn(rows, width) for width in (heads * rank, heads * 3 * rope, rank, rope)]
    return _call("mla_attention", *inputs, chosen, kv_cache, batch, _sharp_scale(rank + rope))


def indexer(
    bench: Bench, heads: int, head_dim: int, count: int, keys: int, streams: int, prompt: int
) -> Problem:
    """The sparse-attention indexer on small integers, whose scores are exact in any order."""
    kv_cache, batch = _paged(bench, IndexSpec(head_dim), _position_ranges(keys, streams, prompt))
    kv_cache.data.round_()
    inputs = [
        bench.randn(len(batch.input_ids), n).round() for n in (heads * head_dim, head_dim, heads)
    ]
    return _call("indexer_topk", *inputs, kv_cache, batch, count)


def delta_rule(
    bench: Bench, key_heads: int, value_heads: int, head_dim: int, streams: int = 0, prompt: int = 0
) -> Problem:
    kind = RecurrentSpec(key_heads, value_heads, head_dim, head_dim, 4)
    slots, batch = _state_slots(bench, kind, streams, prompt)
    rows, count = len(batch.input_ids), len(batch.position_ranges)
    weights = GatedDeltaWeights(
        bench.randn(kind.conv_kernel_size, kind.conv_dim).float() / 2,
        bench.randn(value_heads).float().exp() / 16,
        bench.randn(value_heads).float(),
    )

    def run(
        ops: Ops, inputs: Tensor, rates: Tensor, weights: Any, slots: Any, batch: ForwardBatch
    ) -> Any:
        out = ops.gated_delta_rule(inputs, rates, weights, slots, batch)
        history, left = (
            (kind.conv_kernel_size - 1) * kind.conv_dim,
            slots.data[count : 2 * count, 0],
        )
        return out, left[:, :history], left[:, history:]

    inputs = [bench.randn(rows, width) for width in (kind.conv_dim, 2 * value_heads)]
    return Problem(run, (*inputs, weights, slots, batch))


def convolution(bench: Bench, channels: int, streams: int, prompt: int) -> Problem:
    slots, batch = _state_slots(bench, ConvSpec(channels, 4), streams, prompt)
    x, weight = bench.randn(len(batch.input_ids), channels), bench.randn(4, channels).float()
    return _recurrent_call("causal_conv1d", x, weight, slots, batch)


def linear_attention(
    bench: Bench,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    streams: int,
    prompt: int,
    decay_per_channel: bool = False,
    has_beta: bool = False,
) -> Problem:
    kind = LinearAttentionSpec(key_heads, value_heads, key_dim, value_dim)
    slots, batch = _state_slots(bench, kind, streams, prompt)

    def randn(width: int) -> Tensor:
        return bench.randn(len(batch.input_ids), width, dtype=torch.float32)

    q, k = randn(key_heads * key_dim), randn(key_heads * key_dim) * key_dim**-0.5
    decay = (randn(value_heads * (key_dim if decay_per_channel else 1)) + 3).sigmoid()
    beta = randn(value_heads).sigmoid() if has_beta else None
    v = randn(value_heads * value_dim)
    return _recurrent_call("linear_attention", q, k, v, decay, beta, slots, batch)


def _state_slots(bench: Bench, kind: Any, streams: int, prompt: int) -> tuple[Any, ForwardBatch]:
    """Each sequence starts from a random state, and writes a slot that is full of NaN."""
    ranges = _position_ranges(prompt + 1, streams, prompt)
    batch, count = _batch(bench, ranges, {}), len(ranges)
    slots = bench.ops.allocate_cache(kind, 0, 2 * count, BLOCK_SIZE, "float32")
    slots.data[:count].normal_()
    slots.data[count:] = math.nan
    targets = [
        count + sequence if position == seq_range[-1] else -1
        for sequence, seq_range in enumerate(ranges)
        for position in seq_range
    ]
    batch.state_slots = StateSlots(bench.ints(range(count)), bench.ints(targets))
    return slots, batch


def _recurrent_call(name: str, *arguments: Any) -> Problem:
    """An operation on `_state_slots`. Its result and the states that it wrote are compared."""

    def run(ops: Ops, *values: Any) -> tuple[Tensor, Tensor]:
        *_, slots, batch = values
        count = len(batch.position_ranges)
        return getattr(ops, name)(*values), slots.data[count : 2 * count, 0]

    return Problem(run, arguments, tolerance=FLOAT32_TOLERANCE)


def _sharp_scale(head_dim: int) -> float:
    """Twice the usual softmax scale: with nearly even weights, a few lost keys would not show."""
    return 2 * head_dim**-0.5


def _position_ranges(keys: int, streams: int, prompt: int) -> list[range]:
    """Each sequence's positions in the step. Beside a prompt, the streams differ in length."""
    step = keys // 2 // (streams + 1) if prompt else 0
    ranges = [range(keys - 1 - i * step, keys - i * step) for i in range(streams)]
    return [*ranges, range(keys - prompt, keys)] if prompt else ranges


def _batch(bench: Bench, ranges: Sequence[range], tables: dict[int, BlockTable]) -> ForwardBatch:
    positions = bench.ints([position for seq_range in ranges for position in seq_range])
    starts = bench.ints([0, *accumulate(map(len, ranges))])
    return ForwardBatch(
        positions, positions, positions, starts, tables, ranges, max(s.stop for s in ranges)
    )


def _paged(
    bench: Bench, kind: Any, ranges: Sequence[range], dtype: str | None = None
) -> tuple[Any, ForwardBatch]:
    """A cache of shuffled blocks: random before each range of positions, and NaN from there on."""
    counts = [ceil_div(seq_range.stop, BLOCK_SIZE) for seq_range in ranges]
    kv_cache = bench.ops.allocate_cache(
        kind, 0, sum(counts), BLOCK_SIZE, dtype or bench.sizes.dtype
    )
    blocks = torch.randperm(sum(counts))
    unwritten = torch.empty(sum(counts), BLOCK_SIZE, 1, dtype=torch.bool)
    for seq_range, own in zip(ranges, blocks.split(counts), strict=True):
        unwritten[own] = (
            torch.arange(len(own) * BLOCK_SIZE).view(-1, BLOCK_SIZE, 1) >= seq_range.start
        )
    values = bench.randn(*kv_cache.data.shape)
    kv_cache.data.copy_(values.masked_fill_(unwritten.to(values.device), math.nan))
    if kv_cache.exponents is not None:
        kv_cache.exponents.random_(fp8.EXPONENT_BIAS - 1, fp8.EXPONENT_BIAS + 1)
    table = BlockTable(bench.ints(blocks), bench.ints([0, *accumulate(counts[:-1])]))
    return kv_cache, _batch(bench, ranges, {0: table})


def sampling(bench: Bench, rows: int, vocab: int) -> Problem:
    return _sampling_problem(
        bench, [SamplingMetadata(top_p=0.95, top_k=40, seed=row) for row in range(rows)], vocab
    )


def constrained_sampling(bench: Bench, rows: int, vocab: int, context: int) -> Problem:
    """Sampling with masks and listed penalties, which favour their tokens so as to matter."""
    rng = random.Random(0)
    metadata = [
        SamplingMetadata(
            temperature=(0, 0.7, 1)[row % 3],
            min_p=0.01,
            top_p=0.9,
            seed=row,
            banned_token_ids=rng.sample(range(vocab), 50),
            logit_bias=[(token, 5.0) for token in rng.sample(range(vocab), 50)],
            repetition_penalty=0.8,
            frequency_penalty=-0.5,
            presence_penalty=-0.5,
            prompt_token_ids=rng.choices(range(vocab), k=context),
            output_token_ids=rng.choices(range(vocab), k=context),
            grammar_bitmask=rng.randbytes(vocab // 8),
        )
        for row in range(rows)
    ]
    return _sampling_problem(bench, metadata, vocab)


def tabled_sampling(bench: Bench, rows: int, vocab: int) -> Problem:
    """Sampling with counts and biases in device tables, which move a logit by about its size."""
    rng = np.random.default_rng(0)
    metadata = [
        SamplingMetadata(
            seed=row,
            repetition_penalty=1.3,
            frequency_penalty=2,
            presence_penalty=-3,
            count_table=TokenTable(rng.integers(UNSEEN, 4, vocab).astype(np.float32)),
            bias_table=TokenTable(3 * rng.standard_normal(vocab, np.float32)) if row % 2 else None,
        )
        for row in range(rows)
    ]
    return _sampling_problem(bench, metadata, vocab)


def _sampling_problem(bench: Bench, metadata: list[SamplingMetadata], vocab: int) -> Problem:
    def run(ops: Ops, logits: Tensor) -> Tensor:
        return ops.sample_with_logprobs(logits, metadata, (), False, True).token_ids

    return Problem(run, (3 * bench.randn(len(metadata), vocab),), capturable=False)


def logprobs(bench: Bench, rows: int, vocab: int) -> Problem:
    def run(ops: Ops, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = ops.compute_logprobs(
            logits, [LogprobRequest(row, vocab - 1 - row, 20) for row in range(rows)]
        )
        ids = torch.tensor([[score.rank, *score.top_token_ids] for score in scores])
        return ids, torch.tensor([[score.logprob, *score.top_logprobs] for score in scores])

    logits = 3 * bench.randn(rows, vocab)
    return Problem(run, (logits,), capturable=False, tolerance=FLOAT32_TOLERANCE)
