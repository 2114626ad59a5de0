"""The pieces of a model. A constructor declares tensors; a call is only operations and views."""

from torch import Tensor

from stoker.ops.interface import Batch, PagedKV
from stoker.weights.blueprint import Scope
from stoker.weights.caches import LayerCache


class Linear:
    """Several projections of one input, as one product. `outputs` maps their names to sizes."""

    def __init__(self, scope: Scope, outputs: dict[str, int], inputs: int, bias: bool = False):
        self.ops = scope.ops
        self.sizes = list(outputs.values())
        self.weight = scope.matrix({f"{name}.weight": n for name, n in outputs.items()}, inputs)
        biases = {f"{name}.bias": n for name, n in outputs.items()}
        self.bias = scope.vector(biases) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight.value, self.bias.value if self.bias else None)

    def apart(self, x: Tensor) -> tuple[Tensor, ...]:
        return self(x).split_with_sizes(self.sizes, dim=1)


class Table:
    """A row for each token: embeddings to look up, or an output head, or both when tied."""

    def __init__(self, scope: Scope, tokens: int, width: int) -> None:
        self.ops = scope.ops
        self.weight = scope.matrix({"weight": tokens}, width, table=True)

    def rows(self, ids: Tensor) -> Tensor:
        return self.ops.embed(self.weight.value, ids)

    def logits(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight.value)


class RMSNorm:
    def __init__(self, scope: Scope, size: int, eps: float) -> None:
        self.ops, self.eps = scope.ops, eps
        self.gain = scope.vector({"weight": size})

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.gain.value, self.eps)


class GatedMLP:
    def __init__(
        self, scope: Scope, hidden: int, width: int, *, bias: bool = False, fused: bool = False
    ) -> None:
        self.ops = scope.ops
        stored = {"gate_up_proj": 2 * width} if fused else {"gate_proj": width, "up_proj": width}
        self.gate_up = Linear(scope, stored, hidden, bias)
        self.down = Linear(scope, {"down_proj": hidden}, width, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.ops.silu_mul(self.gate_up(x)))


class PagedAttention:
    def __init__(self, scope: Scope, kind: PagedKV, query_heads: int, scale: float) -> None:
        self.ops, self.scale = scope.ops, scale
        self.cache = scope.cache(LayerCache(kind, query_heads * kind.head_dim))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        return self.ops.attention(q, k, v, self.cache.value, batch, self.scale)
