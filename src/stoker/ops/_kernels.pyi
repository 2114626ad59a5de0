import enum
from collections.abc import Sequence

_View = tuple[int, int, int, int]

PANEL: int

def supported() -> list[str]: ...

class Dtype(enum.Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    fp8 = 3

class Matrix:
    bytes: int
    outputs: int
    inputs: int
    def __init__(
        self, data: int, dtype: Dtype, bits: int, outputs: int, inputs: int, /
    ) -> None: ...

class Cache:
    heads: int
    head_dim: int
    def __init__(
        self, data: int, dtype: Dtype, block_size: int, heads: int, head_dim: int, /
    ) -> None: ...

class Draw:
    def __init__(self, *fields_of_the_interface_draw: object) -> None: ...

class Ask:
    def __init__(self, row: int, token: int, count: int, named: Sequence[int], /) -> None: ...

class Score:
    value: float
    rank: int
    top_ids: list[int]
    top_values: list[float]

class Recording: ...

class Device:
    def __init__(self, isa: str, threads: int, counter: int, /) -> None: ...
    def record(self, into: Recording | None, /) -> None: ...
    def replay(self, recording: Recording, /) -> None: ...
    def pack(self, rows: int, dtype: Dtype, first: int, count: int, into: Matrix, /) -> None: ...
    def embed(self, table: Matrix, ids: int, out: _View, /) -> None: ...
    def linear(self, x: _View, weight: Matrix, bias: int, out: int, /) -> None: ...
    def rms_norm(self, x: _View, gain: int, width: int, eps: float, out: _View, /) -> None: ...
    def silu_mul(self, gate_up: _View, out: _View, /) -> None: ...
    def add(self, a: _View, b: _View, out: _View, /) -> None: ...
    def take(self, x: _View, rows: int, out: _View, /) -> None: ...
    def angles(self, positions: int, frequencies: int, scale: float, out: _View, /) -> None: ...
    def rotate(self, x: _View, head_dim: int, angles: _View, interleaved: bool, /) -> None: ...
    def attention(
        self,
        q: _View,
        k: _View,
        v: _View,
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
    def sample(self, logits: _View, draws: Sequence[Draw], keep: bool, /) -> list[int]: ...
    def score(self, logits: _View, asks: Sequence[Ask], normalise: bool, /) -> list[Score]: ...
