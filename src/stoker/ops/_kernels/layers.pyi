from stoker.ops._kernels.base import Dtype, View

class Cache:
    heads: int
    head_dim: int
    def __init__(
        self, data: int, dtype: Dtype, block_size: int, heads: int, head_dim: int, /
    ) -> None: ...

class LayerCalls:
    def rms_norm(self, x: View, gain: int, width: int, eps: float, out: View, /) -> None: ...
    def silu_mul(self, gate_up: View, out: View, /) -> None: ...
    def add(self, a: View, b: View, out: View, /) -> None: ...
    def take(self, x: View, rows: int, out: View, /) -> None: ...
    def angles(self, positions: int, frequencies: int, scale: float, out: View, /) -> None: ...
    def rotate(self, x: View, head_dim: int, angles: View, interleaved: bool, /) -> None: ...
    def attention(
        self,
        q: View,
        k: View,
        v: View,
        cache: Cache,
        window: int,
        scale: float,
        sequences: int,
        starts: int,
        positions: int,
        slots: int,
        blocks: int,
        block_starts: int,
        out: int,
        /,
    ) -> None: ...
