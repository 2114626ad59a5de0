"""What a layer asks of the cache."""

from dataclasses import dataclass

from stoker.ops.interface import Cache, PagedKV


@dataclass(eq=False)
class LayerCache:
    kind: PagedKV
    query_width: int
    value: Cache = None
