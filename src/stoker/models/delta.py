"""The gated delta net: a recurrent layer whose state has the same size at any length."""

from torch import Tensor

from stoker.models.config import Few
from stoker.models.experts import SoftmaxConfig
from stoker.models.layers import Linear, Regroup, RMSNorm
from stoker.ops.interface import Batch, DeltaState, DeltaWeights
from stoker.weights.blueprint import Scope
from stoker.weights.caches import LayerCache
from stoker.weights.share import Cut, columns, rows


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
        ops, hidden, groups = scope.ops, config.hidden_size, config.linear_num_key_heads
        heads, keys = (
            config.linear_num_value_heads,
            scope.share.part(groups, "linear key heads", copies=True),
        )
        own, each = scope.share.part(heads, "linear value heads"), heads // groups
        state = DeltaState(
            key_heads=len(keys),
            value_heads=len(own),
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
        )
        self.ops, self.channels = ops, state.channels
        key, value = state.key_dim, each * state.value_dim  # For one key head.
        channels, width = groups * (2 * key + value), groups * value
        values, by_head = rows(own, state.value_dim), rows(own)
        (run,), after_keys = values.runs, 2 * groups * key
        run = range(after_keys + run.start, after_keys + run.stop)
        mixed = Cut(0, (*rows(keys, key, key, of=groups).runs, run))
        if grouped:
            inputs, rates = {"in_proj_qkvz": channels + width}, {"in_proj_ba": 2 * heads}
            input_cuts = [_grouped(keys, own, each, 2 * key, state.value_dim)]
            rate_cuts, held = [_grouped(keys, own, each, 0, 1)], len(own) // len(keys)
            sizes = [key, key, held * state.value_dim, held * state.value_dim]
            self.regroup = [Regroup(ops, len(keys), sizes), Regroup(ops, len(keys), [held, held])]
        else:
            inputs = {"in_proj_qkv": channels, "in_proj_z": width}
            rates, self.regroup = {"in_proj_b": heads, "in_proj_a": heads}, []
            input_cuts, rate_cuts = [mixed, values], [by_head, by_head]
        self.inputs = Linear(scope, inputs, hidden, cuts=input_cuts)
        self.rates = Linear(scope, rates, hidden, precise=True, cuts=rate_cuts)
        self.weights = [
            scope.tensor("conv1d.weight", (channels, 1, state.taps), lambda w: w[:, 0].T, mixed),
            scope.tensor("A_log", (heads,), lambda w: w.exp(), by_head),
            scope.vector({"dt_bias": heads}, [by_head]),
        ]
        self.cache = scope.cache(LayerCache(state, 0))
        self.norm = RMSNorm(scope / "norm", state.value_dim, config.rms_norm_eps)
        self.out = Linear(scope, {"out_proj": hidden}, width, cuts=[columns(own, state.value_dim)])

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        inputs, rates = self.inputs(x), self.rates(x)
        if self.regroup:
            inputs, rates = self.regroup[0](inputs), self.regroup[1](rates)
        qkv, gate = inputs[:, : self.channels], inputs[:, self.channels :]
        weights = DeltaWeights(*(weight.value for weight in self.weights))
        x = self.ops.delta_rule(qkv, rates, weights, self.cache.value, batch)
        return self.out(self.ops.activate(gate, "silu", self.norm(x)))


def _grouped(keys: range, own: range, each: int, common: int, size: int) -> Cut:
    """A key head has `common` rows, and then twice over `size` for each of its value heads."""
    stride = common + 2 * each * size
    if len(own) >= each:
        return rows(keys, stride)
    base = keys.start * stride
    firsts = [base + common + (at + own.start % each) * size for at in (0, each)]
    runs = [range(base, base + common), *(range(at, at + len(own) * size) for at in firsts)]
    return Cut(0, tuple(filter(None, runs)))
