"""The gated delta net: a recurrent layer whose state has the same size at any length."""

from torch import Tensor

from stoker.models.config import Few
from stoker.models.experts import SoftmaxConfig
from stoker.models.layers import Linear, Regroup, RMSNorm
from stoker.ops.interface import Batch, DeltaState, DeltaWeights
from stoker.weights.blueprint import Scope
from stoker.weights.caches import LayerCache


class DeltaConfig(SoftmaxConfig, kw_only=True):
    linear_conv_kernel_dim: Few = 4
    linear_key_head_dim: Few = 128
    linear_value_head_dim: Few = 128
    linear_num_key_heads: Few = 16
    linear_num_value_heads: Few = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads does not divide linear_num_value_heads")


class DeltaNet:
    """When `grouped`, the projections are stored together, key head by key head."""

    def __init__(self, config: DeltaConfig, scope: Scope, *, grouped: bool) -> None:
        state = DeltaState(
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
        )
        ops, hidden, heads = scope.ops, config.hidden_size, state.value_heads
        self.ops, self.channels, width = ops, state.channels, heads * state.value_dim
        if grouped:
            inputs, rates = {"in_proj_qkvz": self.channels + width}, {"in_proj_ba": 2 * heads}
            groups, each = state.key_heads, heads // state.key_heads
            sizes = [state.key_dim] * 2 + [each * state.value_dim] * 2
            self.regroup = [Regroup(ops, groups, sizes), Regroup(ops, groups, [each, each])]
        else:
            inputs = {"in_proj_qkv": self.channels, "in_proj_z": width}
            rates, self.regroup = {"in_proj_b": heads, "in_proj_a": heads}, []
        self.inputs = Linear(scope, inputs, hidden)
        self.rates = Linear(scope, rates, hidden, precise=True)
        self.weights = [
            scope.tensor("conv1d.weight", (self.channels, 1, state.taps), lambda w: w[:, 0].T),
            scope.tensor("A_log", (heads,), lambda w: w.exp()),
            scope.vector({"dt_bias": heads}),
        ]
        self.cache = scope.cache(LayerCache(state, 0))
        self.norm = RMSNorm(scope / "norm", state.value_dim, config.rms_norm_eps)
        self.out = Linear(scope, {"out_proj": hidden}, width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        inputs, rates = self.inputs(x), self.rates(x)
        if self.regroup:
            inputs, rates = self.regroup[0](inputs), self.regroup[1](rates)
        qkv, gate = inputs[:, : self.channels], inputs[:, self.channels :]
        weights = DeltaWeights(*(weight.value for weight in self.weights))
        x = self.ops.delta_rule(qkv, rates, weights, self.cache.value, batch)
        return self.out(self.ops.activate(gate, "silu", self.norm(x)))
