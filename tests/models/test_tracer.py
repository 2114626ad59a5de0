"""Tracing and compiling torch code gives what torch computes, or refuses it."""

import pytest
import torch
from torch.nn import functional
from transformers import masking_utils

from stoker.config import DeviceConfig
from stoker.ipc.heartbeat import Heartbeat
from stoker.models.transformers import aten  # noqa: F401 (It registers the operators.)
from stoker.models.transformers.compiler import StageCompiler
from stoker.models.transformers.functions import TracingMode
from stoker.models.transformers.graph import BatchInput, Boundary, Graph, Unsupported
from stoker.models.transformers.masks import MaskPattern, MaskReader
from stoker.models.transformers.symbolic import NUM_TOKENS, add_node, token_columns
from stoker.ops import open_device
from stoker.ops.interface import ForwardBatch
from stoker.weights.spec import ModelSpec, ParamScope

WIDTH = 24
GENERATOR = torch.Generator().manual_seed(0)
VECTOR = torch.randn(WIDTH, generator=GENERATOR)
TABLE = torch.randn(64, 5, generator=GENERATOR)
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
    "hash of positions": (lambda x: x + (positions(x) * 7919)[:, None], "multiplies integers"),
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


def read_mask(function, change=lambda mask: mask):
    reader = MaskReader()
    sizes = {"batch_size": 1, "q_length": NUM_TOKENS, "kv_length": NUM_TOKENS}
    return reader.pattern_of(change(reader.make_mask(mask_function=function, **sizes)))


@pytest.mark.parametrize("size", [1, 5, 4096, 131072])
def test_a_window_and_a_chunk_are_found_however_long(size):
    window = masking_utils.sliding_window_causal_mask_function(size)
    assert read_mask(window) == MaskPattern(sliding_window=size)
    chunks = masking_utils.chunked_causal_mask_function(size + 1, torch.tensor([0]))
    assert read_mask(chunks) == MaskPattern(chunk_size=size + 1)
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
