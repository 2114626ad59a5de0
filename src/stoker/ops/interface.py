"""What a device must do. Activations are two-dimensional: one row for each token."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stoker.config import CacheDtype, WeightFormat
from stoker.messages import Logprobs
from stoker.pulse import Pulse

# Each device lays these out as it likes, and only it looks inside.
Matrix = Any
Cache = Any

# What `sample` gives in place of a token.
NOT_FINITE = -1
ALL_MASKED = -2


class Batch(NamedTuple):
    """A step's inputs, as int32. The rows of a sequence are consecutive, and so are its blocks."""

    ids: Tensor
    positions: Tensor
    slots: Tensor  # Where each token's key goes: block * block size + offset.
    starts: Tensor  # Each sequence's first row, and then the number of rows.
    blocks: Tensor
    block_starts: Tensor


class Layout(NamedTuple):
    outputs: int
    inputs: int
    format: WeightFormat


class PagedKV(NamedTuple):
    """A layer's demand on the cache: a key and a value for each token and head."""

    heads: int
    head_dim: int
    window: int | None = None  # A token sees this many keys, its own included.


class Draw(NamedTuple):
    """How to choose one token. The noise depends on the seed and the position alone."""

    temperature: float = 1.0
    min_p: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    position: int = 0
    allowed: Sequence[int] = ()
    banned: Sequence[int] = ()
    bias: Sequence[tuple[int, float]] = ()
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    prompt: Sequence[int] = ()  # Only penalties read these two.
    output: Sequence[int] = ()


class Ask(NamedTuple):
    """Score `token` in a row of logits, with that row's `alternatives` likeliest."""

    row: int
    token: int
    alternatives: int
    named: Sequence[int] = ()  # If any, these are the alternatives.


class Ops(ABC):
    description: str

    @abstractmethod
    def matrices(self, layouts: Sequence[Layout]) -> list[Matrix]:
        """Room for weights. With integer ones, `linear` quantizes its inputs too."""

    @abstractmethod
    def matrix_bytes(self, layout: Layout) -> int: ...

    @abstractmethod
    def fill(self, matrix: Matrix, first: int, rows: Tensor) -> None:
        """Set some outputs' weights, from a contiguous host tensor of any float type."""

    @abstractmethod
    def seal(self) -> None:
        """The weights are complete. Protect them, and leave no thread, so that we can fork."""

    @abstractmethod
    def start(self, pulse: Pulse) -> None:
        """Get ready to step. The pulse must move during even the longest operation."""

    @abstractmethod
    def cache(self, kind: PagedKV, blocks: int, block_size: int, dtype: CacheDtype) -> Cache: ...

    @abstractmethod
    def cache_bytes(self, kind: PagedKV, dtype: CacheDtype) -> int:
        """For one token."""

    @abstractmethod
    def embed(self, table: Matrix, ids: Tensor) -> Tensor: ...

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        """Normalise each run of `len(gain)` values by itself: a whole row, or each head."""

    @abstractmethod
    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """SiLU of each row's first half, times its second half."""

    @abstractmethod
    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    @abstractmethod
    def take(self, x: Tensor, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """For each position, its scaled cosines and then its sines."""

    @abstractmethod
    def rotate(self, x: Tensor, head_dim: int, angles: Tensor, interleaved: bool) -> Tensor:
        """Turn the first pairs of each head. `x` may be overwritten."""

    @abstractmethod
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, batch: Batch, scale: float
    ) -> Tensor:
        """Store the keys and values, then attend causally to what the cache holds."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[Draw], keep: bool = False) -> list[int]:
        """One token for each row. With `keep`, the rows are left as the draw saw them."""

    @abstractmethod
    def score(self, logits: Tensor, asks: Sequence[Ask], normalise: bool = True) -> list[Logprobs]:
        """A row with no finite maximum scores NaN."""

    def record(self, step: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        """Run `step`, and return its result and a way to run it again on the same buffers.

        It may use nothing but these operations and views. A result lasts until the next step.
        """
        return step(), step
