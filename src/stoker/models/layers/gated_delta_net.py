"""Gated DeltaNet: linear attention whose recurrent state has the same size at any length."""

from torch import Tensor

from stoker.models.config import SmallCount
from stoker.models.layers.fused_moe import SoftmaxMoEConfig
from stoker.models.layers.layernorm import RMSNorm
from stoker.models.layers.linear import Deinterleave, Linear
from stoker.ops.interface import ForwardBatch, GatedDeltaWeights, RecurrentSpec
from stoker.weights.sharding import ShardSpec, column_shard, row_shard
from stoker.weights.spec import LayerCache, ParamScope


class GatedDeltaNetConfig(SoftmaxMoEConfig, kw_only=True):
    """The config keys for Gated DeltaNet layers, as in Qwen3-Next."""

    linear_conv_kernel_dim: SmallCount = 4
    linear_key_head_dim: SmallCount = 128
    linear_value_head_dim: SmallCount = 128
    linear_num_key_heads: SmallCount = 16
    linear_num_value_heads: SmallCount = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads does not divide linear_num_value_heads")


class GatedDeltaNet:
    """A causal convolution, the gated delta rule and a gated norm. The result is a partial sum.

    With `interleaved`, the checkpoint stores the projections together, key head by key head, as
    Qwen3-Next does. Otherwise it has a tensor for each, as Qwen3.5 does.
    """

    def __init__(
        self, config: GatedDeltaNetConfig, scope: ParamScope, *, interleaved: bool
    ) -> None:
        num_k_heads, num_v_heads = config.linear_num_key_heads, config.linear_num_value_heads
        head_k_dim, head_v_dim = config.linear_key_head_dim, config.linear_value_head_dim
        kernel_size = config.linear_conv_kernel_dim
        k_heads = scope.parallel_state.partition(
            num_k_heads, "linear key heads", can_replicate=True
        )
        v_heads = scope.parallel_state.partition(num_v_heads, "linear value heads")
        state_spec = RecurrentSpec(
            num_k_heads=len(k_heads),
            num_v_heads=len(v_heads),
            head_k_dim=head_k_dim,
            head_v_dim=head_v_dim,
            conv_kernel_size=kernel_size,
        )
        self.ops = scope.ops
        self.local_conv_dim = state_spec.conv_dim

        # The convolution's channels are all queries, then all keys, then all values.
        qk_size = 2 * num_k_heads * head_k_dim
        value_size = num_v_heads * head_v_dim
        conv_dim = qk_size + value_size
        qk_shard = row_shard(k_heads, head_k_dim, head_k_dim, total_heads=num_k_heads)
        v_rows = range(qk_size + v_heads.start * head_v_dim, qk_size + v_heads.stop * head_v_dim)
        qkv_shard = ShardSpec(0, (*qk_shard.ranges, v_rows))
        v_head_shard = row_shard(v_heads)

        self.deinterleave_qkvz: Deinterleave | None = None
        self.deinterleave_ba: Deinterleave | None = None
        if interleaved:
            v_per_k = num_v_heads // num_k_heads
            qkvz_features = {"in_proj_qkvz": conv_dim + value_size}
            ba_features = {"in_proj_ba": 2 * num_v_heads}
            qkvz_shards = [
                _interleaved_shard(k_heads, v_heads, v_per_k, 2 * head_k_dim, head_v_dim)
            ]
            ba_shards = [_interleaved_shard(k_heads, v_heads, v_per_k, 0, 1)]
            local_v_per_k = len(v_heads) // len(k_heads)
            v_width = local_v_per_k * head_v_dim
            self.deinterleave_qkvz = Deinterleave(
                self.ops, len(k_heads), [head_k_dim, head_k_dim, v_width, v_width]
            )
            self.deinterleave_ba = Deinterleave(
                self.ops, len(k_heads), [local_v_per_k, local_v_per_k]
            )
        else:
            qkvz_features = {"in_proj_qkv": conv_dim, "in_proj_z": value_size}
            ba_features = {"in_proj_b": num_v_heads, "in_proj_a": num_v_heads}
            qkvz_shards = [qkv_shard, row_shard(v_heads, head_v_dim)]
            ba_shards = [v_head_shard, v_head_shard]
        self.in_proj_qkvz = Linear(scope, qkvz_features, config.hidden_size, shards=qkvz_shards)
        self.in_proj_ba = Linear(
            scope, ba_features, config.hidden_size, skip_quantization=True, shards=ba_shards
        )
        self.conv_weight = scope.declare_tensor(
            "conv1d.weight", (conv_dim, 1, kernel_size), lambda stored: stored[:, 0].T, qkv_shard
        )
        self.decay = scope.declare_tensor("A_log", (num_v_heads,), Tensor.exp, v_head_shard)
        self.dt_bias = scope.declare_vector({"dt_bias": num_v_heads}, [v_head_shard])
        self.cache = scope.declare_cache(LayerCache(state_spec, query_width=0))
        self.norm = RMSNorm(scope / "norm", head_v_dim, config.rms_norm_eps)
        self.out_proj = Linear(
            scope,
            {"out_proj": config.hidden_size},
            value_size,
            shards=[column_shard(v_heads, head_v_dim)],
        )

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        qkvz, ba = self.in_proj_qkvz(x), self.in_proj_ba(x)
        if self.deinterleave_qkvz and self.deinterleave_ba:
            qkvz, ba = self.deinterleave_qkvz(qkvz), self.deinterleave_ba(ba)
        qkv, z = qkvz[:, : self.local_conv_dim], qkvz[:, self.local_conv_dim :]
        weights = GatedDeltaWeights(self.conv_weight.value, self.decay.value, self.dt_bias.value)
        x = self.ops.gated_delta_rule(qkv, ba, weights, self.cache.value, batch)
        return self.out_proj(self.ops.activate(z, "silu", self.norm(x)))


def _interleaved_shard(
    k_heads: range, v_heads: range, v_per_k: int, qk_rows: int, v_rows: int
) -> ShardSpec:
    """A rank's rows of a projection that is stored key head by key head.

    Each key head has `qk_rows` rows, and then two sections (v and z, or b and a) that have
    `v_rows` rows for each of its `v_per_k` value heads.
    """
    rows_per_k_head = qk_rows + 2 * v_per_k * v_rows
    if len(v_heads) >= v_per_k:
        return row_shard(k_heads, rows_per_k_head)
    # Several ranks share this key head, and each takes some of its value heads.
    base = k_heads.start * rows_per_k_head
    ranges = [range(base, base + qk_rows)] if qk_rows else []
    for section in (0, 1):
        first = base + qk_rows + (section * v_per_k + v_heads.start % v_per_k) * v_rows
        ranges.append(range(first, first + len(v_heads) * v_rows))
    return ShardSpec(0, tuple(ranges))
