"""Tracing and compiling torch code gives what torch computes, or refuses it."""

import pytest
import torch
from torch.nn import functional
from transformers import GPT2Config, masking_utils

from stoker.config import DeviceConfig, ParallelConfig, RankInfo
from stoker.errors import UsageError
from stoker.ipc.heartbeat import Heartbeat
from stoker.models.transformers import aten  # noqa: F401 (It registers the operators.)
from stoker.models.transformers.compiler import StageCompiler
from stoker.models.transformers.context_length import table_limits
from stoker.models.transformers.functions import TracingMode
from stoker.models.transformers.graph import BatchInput, Boundary, Graph, Linear, Unsupported
from stoker.models.transformers.masks import MaskPattern, MaskReader
from stoker.models.transformers.symbolic import NUM_TOKENS, SymbolicWeight, add_node, token_columns
from stoker.models.transformers.tensor_parallel import shard_trace
from stoker.models.transformers.tracer import Trace
from stoker.ops import open_device
from stoker.ops.interface import ForwardBatch
from stoker.weights.sharding import ParallelState
from stoker.weights.spec import ModelSpec, ParamScope

WIDTH = 24
GENERATOR = torch.Generator().manual_seed(0)
VECTOR = torch.randn(WIDTH, generator=GENERATOR)
TABLE = torch.randn(64, 5, generator=GENERATOR)
LOG_SCALES = (torch.arange(1, 129).log() / 2.5).clamp(min=1)  # The first 12 are equal.
MATRIX = torch.randn(6, 3, generator=GENERATOR)


def heads(x):
    return x.unflatten(-1, (4, 6))


def positions(x):
    return torch.arange(x.shape[1])


def write_through_a_view(x):
    x = x.clone()
    heads(x)[..., ::2] *= 3
    x[..., :5] = 1.5
    return x


def write_to_a_copy(x):
    copy = x * 1
    copy += 2
    return x * copy


def fill_a_new_tensor(x):
    out = torch.zeros(*x.shape[:-1], 30)
    out[..., :3] = x.new_ones(3)
    out[..., 3:27].copy_(x)
    return out.exp()


def route_in_groups(x):
    scores = heads(x.sigmoid())
    groups = scores.topk(2).values.sum(-1).topk(2).indices
    mask = torch.zeros_like(scores[..., 0]).scatter_(-1, groups, 1)
    chosen = scores.masked_fill(~mask.bool()[..., None], -torch.inf).flatten(-2).topk(3).indices
    return torch.cat([x.gather(-1, chosen), chosen.float()], -1)


def rotate_as_complex(x):
    angles = positions(x)[:, None] * VECTOR[:12]
    pairs = torch.view_as_complex(x.unflatten(-1, (12, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)


FUNCTIONS = {
    "identity": lambda x: x,
    "rearranged": lambda x: heads(x).transpose(1, 2).flip(-1).roll(1, 1).transpose(1, 2),
    "tokens last": lambda x: (x.mT * VECTOR[:, None]).softmax(1).mT,
    "tokens merged with heads": lambda x: x.view(-1, 6).log_softmax(-1).view(x.shape),
    "padded and joined": lambda x: torch.cat([functional.pad(x, (1, 2), value=3), -x], -1) ** 2,
    "repeated": lambda x: heads(x).repeat_interleave(2, dim=2).tanh(),
    "layer norm": lambda x: functional.layer_norm(x, (WIDTH,), VECTOR, VECTOR.flip(0)),
    "rms norm of heads": lambda x: functional.rms_norm(heads(x), (6,), VECTOR[:6], 1e-5),
    "normalized": lambda x: functional.normalize(heads(x), dim=2),
    "variance": lambda x: heads(x).var(-1) + heads(x).var(-1, unbiased=False),
    "deviation": lambda x: heads(x).std(-1) + heads(x).std(-1, unbiased=False) + heads(x).amin(-1),
    "group norm": lambda x: functional.group_norm(x[0], 3, VECTOR, VECTOR.flip(0)),
    "sorted": lambda x: x.sort().values + x.argsort(descending=True),
    "all and any": lambda x: (heads(x) > -1).all(-1) + 2.0 * (heads(x) > 1).any(-1),
    "elu and glu": lambda x: functional.glu(functional.elu(x, 0.5)).exp2().log2(),
    "gelu": lambda x: functional.gelu(x) + 2 * functional.gelu(x, approximate="tanh"),
    "silu and mish": lambda x: functional.silu(x) + 2 * functional.mish(x),
    "relus": lambda x: x.relu() + functional.leaky_relu(x, 0.3) + functional.relu6(x * 5),
    "softplus": lambda x: functional.softplus(x * 20, beta=2) + functional.logsigmoid(x),
    "exp and log": lambda x: x.expm1() + x.abs().log1p() + x.logsumexp(-1, keepdim=True),
    "powers": lambda x: x**3 + x.abs() ** 1.5 + 2**x + (x.abs() + 1) ** -0.5,
    "rounding": lambda x: (x * 3).long() + 10 * x.ceil() + 100 * x.sign() + x.floor() / 10,
    "comparisons": lambda x: ((x >= 0.5) | (x < -1) & ~(x <= -2)) + 2.0 * (x != x.flip(-1)),
    "clamps": lambda x: x.clamp(-0.5, 1) + x.clamp(min=VECTOR) + x.minimum(x.flip(-1)),
    "extremes": lambda x: heads(x).max(-1).values + heads(x).argmin(-1) + heads(x).amax(-1),
    "arithmetic": lambda x: torch.lerp(1 - x, x / VECTOR, 0.25).sub(x, alpha=2).addcmul(x, x),
    "small matmuls": lambda x: torch.einsum("bthd,btgd->bthg", heads(x), heads(x)) @ MATRIX[:4],
    "one hot": lambda x: functional.one_hot(x.argmax(-1), WIDTH) * x,
    "scatter add": lambda x: x.scatter_add(-1, x.topk(3).indices // 2, x[..., :3]),
    "table by value": lambda x: TABLE[x.topk(2).indices],
    "table by position": lambda x: TABLE[positions(x) + 2] + x[..., :5],
    "integer positions": lambda x: x + (positions(x) % 3 + positions(x) // 4)[:, None],
    "counted positions": lambda x: x * torch.ones(x.shape[1], dtype=torch.long).cumsum(0)[:, None],
    "negative indices": lambda x: TABLE[x.topk(2).indices - 12] + TABLE[positions(x) - 1, None],
    "table cut to the length": lambda x: x * LOG_SCALES[None, : x.shape[1], None],
    "positions from 1": lambda x: x + (torch.arange(1, x.shape[1] + 1) // 10)[:, None],
    "products of indices": lambda x: x.topk(2).indices * 1000 * x.argmax(-1, keepdim=True),
    "sum of booleans": lambda x: ((x > 0) + (x > -1)).float(),
    "integer powers": lambda x: x**5 + x**6 + x.relu() ** 0,
    "softplus threshold": lambda x: functional.softplus(x, threshold=1),
    "largest norm": lambda x: torch.linalg.vector_norm(heads(x), torch.inf, -1),
    "logsumexp of nothing": lambda x: heads(x.masked_fill(x < 1, -torch.inf)).logsumexp(-1).exp(),
    "round": lambda x: (x * 3).round() + ((x * 4).floor() / 2).round() * 10,
    "nan to num": lambda x: x.log().nan_to_num(2.0) + (x / x.relu()).nan_to_num(neginf=-3.0),
    "hard activations": lambda x: functional.hardswish(x * 3) + functional.hardsigmoid(x * 3),
    "write through a view": write_through_a_view,
    "write to a copy": write_to_a_copy,
    "fill a new tensor": fill_a_new_tensor,
    "route in groups": route_in_groups,
    "rotate as complex": rotate_as_complex,
}

REFUSED = {
    "mean over tokens": (lambda x: x - x.mean(1, keepdim=True), "mixes tokens"),
    "softmax over tokens": (lambda x: x.softmax(1), "mixes tokens"),
    "previous token": (lambda x: x + functional.pad(x, (0, 0, 1, -1)), "mixes tokens"),
    "first token": (lambda x: x + x[:, :1], "mixes tokens"),
    "reversed": (lambda x: x.flip(1), "mixes tokens"),
    "own attention": (lambda x: (x @ x.mT).softmax(-1) @ x, "mixes tokens"),
    "a constant for each token": (lambda x: x + TABLE[: x.shape[1], :1], "mixes tokens"),
    "last position": (lambda x: x / positions(x).max(), "mixes tokens"),
    "branch on a value": (lambda x: x if x[0, 0, 0].item() else -x, "from the values"),
    "hash of positions": (lambda x: x + (positions(x) * 7919)[:, None], "integers that may"),
    "hash in small steps": (lambda x: x + (positions(x) * 15 * 15)[:, None], "integers that may"),
    "large offset": (lambda x: x + ((positions(x) + 2**30) % 3)[:, None], "integers that may"),
    "scatter into one head": (
        lambda x: heads(x).scatter(-1, heads(x)[:, :, :1].argmax(-1, keepdim=True), 0.0),
        "a part of a tensor",
    ),
    "unknown operator": (lambda x: x.cumsum(-1), "uses cumsum"),
}


def trace(function):
    graph = Graph()
    graph.add(BatchInput(width=1, name="positions"))
    source = Boundary(width=WIDTH)
    with torch.no_grad(), TracingMode(graph):
        result = function(add_node(graph, source, WIDTH))
    return graph, source, token_columns(result)


@pytest.fixture(scope="module")
def ops():
    ops = open_device(DeviceConfig(device_type="cpu", num_threads=1))
    ops.start(Heartbeat())
    return ops


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_compiled_function_computes_what_torch_does_at_another_length(ops, name):
    graph, source, result = trace(FUNCTIONS[name])
    stage = StageCompiler(graph, ParamScope(ModelSpec(ops, "float32")), source, result).compile()
    x = torch.randn(3 * NUM_TOKENS + 2, WIDTH, generator=torch.Generator().manual_seed(1))
    counted = torch.arange(len(x), dtype=torch.int32)
    batch = ForwardBatch(counted, counted, counted, counted, {})
    expected = FUNCTIONS[name](x[None]).reshape(len(x), -1).float()
    torch.testing.assert_close(stage(x, batch), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", REFUSED)
def test_what_no_row_program_can_compute_is_refused(name):
    function, reason = REFUSED[name]
    with pytest.raises(Unsupported, match=reason):
        trace(function)


def weight(x, name, *shape):
    return SymbolicWeight.of(x.graph, name, torch.empty(shape, device="meta"))


@pytest.mark.parametrize(
    "multiply",
    [
        lambda x, matrix: x @ matrix.T,
        lambda x, matrix: functional.linear(x, matrix.detach()),
        lambda x, matrix: x @ matrix.permute(1, 0),
        lambda x, matrix: torch.mm(x[0], matrix.t()),
    ],
)
def test_a_matrix_of_real_size_is_a_matmul_however_it_is_written(multiply):
    graph, _, result = trace(lambda x: multiply(x, weight(x, "matrix", 50_000, WIDTH)))
    assert [type(node) for node in graph.nodes_of(result)] == [Linear]


def test_a_matrix_in_both_orientations_is_refused():
    def there_and_back(x):
        matrix = weight(x, "matrix", WIDTH, WIDTH)
        return functional.linear(x, matrix) @ matrix

    with pytest.raises(Unsupported, match="both matrix and its transpose"):
        trace(there_and_back)


@pytest.mark.parametrize(
    ("function", "lengths"),
    [
        (lambda x: functional.embedding(positions(x) + 2, weight(x, "table", 514, 8)), [512]),
        (lambda x: weight(x, "table", 1, 300, 8)[:, : x.shape[1]], [300]),
        (lambda x: (weight(x, "table", 300, 8) * 2)[positions(x) + 3 - 1], [298]),
        (lambda x: TABLE[positions(x) // 32], [2048]),
        (lambda x: x * positions(x)[:, None], []),
    ],
)
def test_the_context_ends_with_a_table_of_positions_whatever_the_config_says(function, lengths):
    limits = table_limits(trace(function)[0], GPT2Config(n_positions=2048))
    assert [limit.num_tokens for limit in limits] == lengths


def test_a_branch_on_the_length_ends_the_context_where_it_would_turn():
    graph = Graph()
    graph.add(BatchInput(width=1, name="positions"))
    with TracingMode(graph) as mode:
        length = torch.max(torch.arange(NUM_TOKENS)[None]) + 1
        assert length
        assert not length > 4096
    assert [limit.num_tokens for limit in mode.limits] == [4096]


def test_a_stored_table_takes_its_columns_only_once():
    graph, _, _ = trace(lambda x: weight(x, "table", WIDTH, 1000)[x.argmax(-1)])
    assert sum(node.width for node in graph.nodes) < 1.5 * WIDTH * 1000


@pytest.mark.parametrize("tp_rank", [0, 1])
def test_tensor_parallelism_is_refused_if_ranks_would_run_different_collectives(tp_rank):
    def two_branches(x):
        def project(x, name, size):
            return functional.linear(x, weight(x, name, size, x.shape[-1]))

        branches = [project(project(x, f"up{i}", 32), f"down{i}", WIDTH) for i in range(2)]
        return project(x + project(torch.cat(branches, -1), "out", WIDTH), "head", 100)

    graph, source, logits = trace(two_branches)
    rank_info = RankInfo(ParallelConfig(tensor_parallel_size=2), tp_rank)
    with pytest.raises(UsageError, match="only some ranks"):
        shard_trace(Trace(graph, logits, source), ParallelState(rank_info))


def read_mask(function, change=lambda mask: mask):
    reader = MaskReader()
    sizes = {"batch_size": 1, "q_length": NUM_TOKENS, "kv_length": NUM_TOKENS}
    return reader.pattern_of(change(reader.make_mask(mask_function=function, **sizes)))


@pytest.mark.parametrize("size", [1, 5, 4096, 131072])
def test_a_window_and_a_chunk_are_found_however_long(size):
    window = masking_utils.sliding_window_causal_mask_function(size)
    assert read_mask(window) == MaskPattern(sliding_window=size)
    chunks = masking_utils.chunked_causal_mask_function(size + 1, torch.tensor([0]))
    assert read_mask(chunks) == MaskPattern(size + 1, is_chunked=True)
    assert read_mask(masking_utils.causal_mask_function) == MaskPattern()


@pytest.mark.parametrize(
    "function",
    [
        lambda batch, head, q, k: k >= 0,
        lambda batch, head, q, k: k <= q + 1,
        lambda batch, head, q, k: (k <= q) & ((k < 4) | (k > q - 100_000)),  # With sink tokens.
        lambda batch, head, q, k: (k <= q) & ((head == 0) | (k > q - 512)),
        lambda batch, head, q, k: (k <= q) & ((q - k < 64) | (k % 2 == 0)),
    ],
)
def test_any_other_mask_is_refused(function):
    with pytest.raises(Unsupported, match="neither causal nor a sliding window"):
        read_mask(function)


@pytest.mark.parametrize("change", [torch.clone, lambda mask: mask.add_(1), lambda mask: mask[0]])
def test_a_mask_that_the_model_has_worked_on_is_refused(change):
    with pytest.raises(Unsupported, match="a mask of its own"):
        read_mask(masking_utils.causal_mask_function, change)
