import enum
from collections.abc import Sequence

from stoker.ops._kernels.base import Dtype, View
from stoker.ops._kernels.matrices import Matrix

_Paging = tuple[int, int, int, int, int]

class Activation(enum.Enum):
    silu = 0
    gelu = 1
    sigmoid = 2

class Cache:
    bytes: int
    def __init__(
        self, data: int, dtype: Dtype, block_size: int, heads: int, head_dim: int, values: bool, /
    ) -> None: ...

class LatentCache:
    bytes: int
    def __init__(self, data: int, dtype: Dtype, block: int, rank: int, rope: int, /) -> None: ...

class StateCache:
    bytes: int
    def __init__(self, data: int, /, *fields_of_delta_state: int) -> None: ...

class Stack:
    def __init__(self, matrices: Sequence[Matrix], /) -> None: ...

class Routing:
    def __init__(self, *fields_of_the_interface_routing: float) -> None: ...

class LayerCalls:
    def rms_norm(self, x: View, gain: int, width: int, eps: float, out: View, /) -> None: ...
    def layer_norm(self, x: View, gain: int, bias: int, eps: float, out: View, /) -> None: ...
    def activate(self, kind: Activation, x: View, times: View, out: View, /) -> None: ...
    def add(self, a: View, b: View, out: View, /) -> None: ...
    def scale(self, x: View, factor: float, out: View, /) -> None: ...
    def take(self, x: View, rows: int, out: View, /) -> None: ...
    def columns(self, x: View, order: int, out: View, /) -> None: ...
    def angles(self, positions: int, frequencies: int, scale: float, out: View, /) -> None: ...
    def rotate(self, x: View, head: int, skip: int, angles: View, paired: bool, /) -> None: ...
    def attention(
        self,
        q: View,
        k: View,
        v: View,
        cache: Cache,
        paging: _Paging,
        horizons: int,
        window: int,
        scale: float,
        out: int,
        /,
    ) -> None: ...
    def choose_keys(
        self, q: View, k: View, weights: View, cache: Cache, paging: _Paging, out: int, n: int, /
    ) -> None: ...
    def latent_attention(
        self,
        absorbed: View,
        queries: View,
        latents: View,
        keys: View,
        chosen: int,
        count: int,
        cache: LatentCache,
        paging: _Paging,
        scale: float,
        out: View,
        /,
    ) -> None: ...
    def delta_rule(
        self,
        inputs: View,
        rates: View,
        filter: int,
        speeds: int,
        step_bias: int,
        cache: StateCache,
        sequences: int,
        starts: int,
        sources: int,
        targets: int,
        out: View,
        /,
    ) -> None: ...
    def route(self, x: View, bias: int, how: Routing, chosen: int, weights: View, /) -> None: ...
    def experts(
        self,
        x: View,
        chosen: int,
        weights: View,
        gate_up: Stack,
        down: Stack,
        lowest: int,
        out: View,
        /,
    ) -> None: ...
    def by_head(self, x: View, heads: Stack, out: View, /) -> None: ...
