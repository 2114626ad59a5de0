"""The pieces of a model. A constructor declares tensors; a call is only operations and views."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from stoker.ops.interface import Activation, Ops, Stack
from stoker.weights.blueprint import Scope, Weight
from stoker.weights.share import Cut, columns, rows


class Linear:
    """Several projections of one input, as one product. `outputs` maps their names to sizes.

    A precise one is not rounded by --quantization. With a cut of its columns, the result is this
    rank's part of a sum.
    """

    def __init__(
        self,
        scope: Scope,
        outputs: dict[str, int],
        inputs: int,
        bias: bool = False,
        *,
        precise: bool = False,
        cuts: Sequence[Cut | None] = (),
    ) -> None:
        self.ops = scope.ops
        weights = {f"{name}.weight": n for name, n in outputs.items()}
        self.weight = scope.matrix(weights, inputs, precise=precise, cuts=cuts)
        self.sizes = [self.weight.held_shape(name)[0] for name in self.weight.parts]
        biases = {f"{name}.bias": n for name, n in outputs.items()}
        summed = any(cut and cut.axis for cut in cuts)
        self.bias = scope.vector(biases, () if summed else cuts) if bias else None
        if summed and scope.share.place.shard:
            self.bias = None  # The first rank adds it.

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
        self._order = torch.cat([part.flatten() for part in stored.split_with_sizes(sizes, dim=1)])

    @cached_property
    def order(self) -> Tensor:
        return self.ops.card.upload(self._order)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.columns(x, self.order)


class Table:
    """A row for each token: embeddings to look up, or an output head, or both when tied."""

    def __init__(self, scope: Scope, tokens: int, width: int) -> None:
        self.ops, self.share, self.tokens = scope.ops, scope.share, tokens
        each = -(-tokens // self.share.place.layout.tensor)
        self.lowest = each * self.share.place.shard
        held = range(self.lowest, min(tokens, self.lowest + each))
        self.weight = scope.matrix({"weight": tokens}, width, table=True, cuts=[rows(held)])

    def rows(self, ids: Tensor) -> Tensor:
        """This rank's part of a sum."""
        return self.ops.embed(self.weight.value, ids, self.lowest)

    def logits(self, x: Tensor) -> Tensor:
        own, team = self.ops.linear(x, self.weight.value), self.share.team
        return team.gather(own, self.tokens, self) if team else own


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
        whole: bool = False,
    ) -> None:
        self.ops, self.activation = scope.ops, activation
        stored = {"gate_up_proj": 2 * width} if fused else {"gate_proj": width, "up_proj": width}
        part = range(width) if whole else scope.share.part(width, "MLP channels", unit=2)
        cuts = [rows(part, 1, 1, of=width)] if fused else [rows(part)] * 2
        self.gate_up = Linear(scope, stored, hidden, bias, cuts=() if whole else cuts)
        cuts = [] if whole else [columns(part)]
        self.down = Linear(scope, {"down_proj": hidden}, width, bias, cuts=cuts)

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=1)
        return self.down(self.ops.activate(gate, self.activation, up))
