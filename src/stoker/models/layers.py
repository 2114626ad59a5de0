"""The pieces of a model. A constructor declares tensors; a call is only operations and views."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from stoker.ops.interface import Activation, Ops, Stack
from stoker.weights.blueprint import Scope, Weight


class Linear:
    """Several projections of one input, as one product. `outputs` maps their names to sizes.

    A precise one is not rounded by --quantization.
    """

    def __init__(
        self,
        scope: Scope,
        outputs: dict[str, int],
        inputs: int,
        bias: bool = False,
        *,
        precise: bool = False,
    ) -> None:
        self.ops = scope.ops
        self.sizes = list(outputs.values())
        weights = {f"{name}.weight": n for name, n in outputs.items()}
        self.weight = scope.matrix(weights, inputs, precise=precise)
        biases = {f"{name}.bias": n for name, n in outputs.items()}
        self.bias = scope.vector(biases) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight.value, self.bias.value if self.bias else None)

    def apart(self, x: Tensor) -> tuple[Tensor, ...]:
        return self(x).split_with_sizes(self.sizes, dim=1)


class Matrices:
    """Some of one shape that one operation chooses among: a layer's experts, or its heads."""

    def __init__(self, ops: Ops, weights: Iterable[Weight]) -> None:
        self.ops, self.weights = ops, list(weights)

    @cached_property
    def stack(self) -> Stack:
        return self.ops.stack([weight.value for weight in self.weights])


class Regroup:
    """From columns stored as `[a b | a b | ...]`, with these sizes, to all a and then all b."""

    def __init__(self, ops: Ops, groups: int, sizes: list[int]) -> None:
        self.ops = ops
        stored = torch.arange(groups * sum(sizes), dtype=torch.int32).view(groups, -1)
        self.order = torch.cat([part.flatten() for part in stored.split_with_sizes(sizes, dim=1)])

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.columns(x, self.order)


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
    def __init__(self, scope: Scope, size: int, eps: float, offset: float = 0) -> None:
        self.ops, self.eps = scope.ops, eps
        self.gain = scope.tensor("weight", (size,), lambda stored: stored + offset)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.gain.value, self.eps)


class LayerNorm:
    def __init__(self, scope: Scope, size: int, eps: float) -> None:
        self.ops, self.eps = scope.ops, eps
        self.gain, self.bias = scope.vector({"weight": size}), scope.vector({"bias": size})

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.layer_norm(x, self.gain.value, self.bias.value, self.eps)


class GatedMLP:
    def __init__(
        self,
        scope: Scope,
        hidden: int,
        width: int,
        *,
        bias: bool = False,
        fused: bool = False,
        activation: Activation = "silu",
    ) -> None:
        self.ops, self.activation = scope.ops, activation
        stored = {"gate_up_proj": 2 * width} if fused else {"gate_proj": width, "up_proj": width}
        self.gate_up = Linear(scope, stored, hidden, bias)
        self.down = Linear(scope, {"down_proj": hidden}, width, bias)

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=1)
        return self.down(self.ops.activate(gate, self.activation, up))
