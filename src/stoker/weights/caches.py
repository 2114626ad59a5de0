"""What a layer asks of the cache."""

from dataclasses import dataclass

from stoker.ops.interface import Cache, CacheKind


@dataclass(eq=False)
class LayerCache:
    kind: CacheKind
    query_width: int  # A token does about twice this many multiply-adds with each cached one.
    stage: int = 0
    pool: int = 0  # The memory plan chooses it.
    value: Cache = None
