"""Helpers for testing every back end's FP8 cache. The oracle is torch's rounding to e4m3."""

import torch

from stoker.ops.interface import KVSpec, MLASpec
from tests.ops.paging import Paging


def rounded(x):
    """Round to FP8 with a power-of-two scale that puts each row's maximum in [128, 256)."""
    scales = torch.exp2(x.abs().amax(-1, keepdim=True).double().log2().floor() - 7)
    return ((x / scales).float().to(torch.float8_e4m3fn).double() * scales).float()


def every_code(factors):
    """Rows with all e4m3 values below 256, and values and ties between them, times each factor."""
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    codes = codes.where(codes.abs() < 256, 0)
    return torch.stack([codes * (each * f) for each in (1, 1.04, 1.0625, 0.7) for f in factors])


def spread(x, width, octaves):
    """Scale each run of `width` values by its own random power of two, within `octaves`."""
    runs = x.unflatten(1, (-1, width))
    factors = torch.exp2(torch.empty(*runs.shape[:2], 1).uniform_(*octaves))
    return (runs * factors).flatten(1)


def attention_rig(spec: KVSpec, length, octaves, make=Paging):
    """Inputs whose keys and values have magnitudes of about 2**octave each.

    Queries shrink as keys grow, so that scores stay moderate.
    """
    rig: Paging = make([length], spec, [spec.num_kv_heads * spec.head_dim * n for n in (2, 1, 1)])
    q, k, v = rig.rows[0].split(rig.widths, 1)
    key, value = octaves
    q *= 2.0**-key
    k.copy_(spread(k, spec.head_dim, (key - 3, key)))
    v.copy_(spread(v, spec.head_dim, (value - 3, value)))
    return rig


def mla_rig(spec: MLASpec, length, octaves, make=Paging):
    """MLA inputs whose two cached parts have magnitudes of about 2**octave each."""
    rig: Paging = make([length], spec, [3 * spec.kv_lora_rank, 3 * spec.rope_dim, *spec])
    q_absorbed, queries, kv_c, k_pe = rig.rows[0].split(rig.widths, 1)
    for query, part, octave in zip((q_absorbed, queries), (kv_c, k_pe), octaves, strict=True):
        query *= 2.0**-octave
        part.copy_(spread(part, part.shape[1], (octave - 3, octave)))
    return rig


def round_cached_parts(rig: Paging):
    """Round the cached inputs in place, so that a wider cache holds what FP8 should."""
    for part in rig.rows[0].split(rig.widths, 1)[-2:]:
        width = rig.kind.head_dim if isinstance(rig.kind, KVSpec) else part.shape[1]
        part.copy_(rounded(part.unflatten(1, (-1, width))).flatten(1))


SPECS = [(KVSpec(3, 20), attention_rig), (MLASpec(40, 6), mla_rig)]
