"""What every back end's FP8 cache must do. The oracle is torch's rounding to e4m3."""

import torch

from stoker.ops.interface import LatentRows, PagedKV
from tests.ops.paging import Paging


def rounded(x):
    """Each row is scaled by the power of two that brings its largest magnitude to [128, 256)."""
    scales = torch.exp2(x.abs().amax(-1, keepdim=True).double().log2().floor() - 7)
    return ((x / scales).float().to(torch.float8_e4m3fn).double() * scales).float()


def every_code(factors):
    """Rows of all e4m3 values below 256, of values and ties between them, and of each factor."""
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    codes = codes.where(codes.abs() < 256, 0)
    return torch.stack([codes * (each * f) for each in (1, 1.04, 1.0625, 0.7) for f in factors])


def spread(x, width, octaves):
    """Each run of `width` values gets a magnitude of its own."""
    runs = x.unflatten(1, (-1, width))
    factors = torch.exp2(torch.empty(*runs.shape[:2], 1).uniform_(*octaves))
    return (runs * factors).flatten(1)


def attention_rig(kind, length, octaves, make=Paging):
    """Keys of about 2**octave, with queries as small as they are large, and values likewise."""
    rig = make([length], kind, [kind.heads * kind.head_dim * n for n in (2, 1, 1)])
    q, k, v = rig.rows[0].split(rig.widths, 1)
    key, value = octaves
    q *= 2.0**-key
    k.copy_(spread(k, kind.head_dim, (key - 3, key)))
    v.copy_(spread(v, kind.head_dim, (value - 3, value)))
    return rig


def latent_rig(kind, length, octaves, make=Paging):
    rig = make([length], kind, [3 * kind.rank, 3 * kind.rope, *kind])
    absorbed, queries, latents, keys = rig.rows[0].split(rig.widths, 1)
    for query, part, octave in zip((absorbed, queries), (latents, keys), octaves, strict=True):
        query *= 2.0**-octave
        part.copy_(spread(part, part.shape[1], (octave - 3, octave)))
    return rig


def round_cached_parts(rig):
    """In place. A float32 cache of them then holds what an FP8 cache of the originals should."""
    for part in rig.rows[0].split(rig.widths, 1)[-2:]:
        width = rig.kind.head_dim if isinstance(rig.kind, PagedKV) else part.shape[1]
        part.copy_(rounded(part.unflatten(1, (-1, width))).flatten(1))


KINDS = [(PagedKV(3, 20), attention_rig), (LatentRows(40, 6), latent_rig)]
