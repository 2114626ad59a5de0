"""Ascend NPUs: the reference operations, with sampling on the host, which has 64-bit floats."""

from collections.abc import Sequence

from torch import Tensor

from stoker.config import CacheDtype
from stoker.errors import UsageError
from stoker.messages import Logprobs
from stoker.ops.interface import Ask, CacheKind, Card, Draw, Drawn, Ops
from stoker.ops.reference import ReferenceOps
from stoker.pulse import Pulse


class AscendOps(ReferenceOps):
    def __init__(self, card: Card, host: Ops) -> None:
        super().__init__(1, card)
        self.description = f"{card.device} ({card.name}) with reference operations (untuned)"
        self._host = host
        host.seal()  # Its threads would not survive a fork.

    def start(self, pulse: Pulse) -> None:
        super().start(pulse)
        self._host.start(pulse)

    def cache_bytes(self, kind: CacheKind, dtype: CacheDtype) -> int:
        if dtype == "fp8":
            raise UsageError("An NPU cannot hold an fp8 cache.", "Leave out --kv-cache-dtype.")
        return super().cache_bytes(kind, dtype)

    def draw(
        self,
        logits: Tensor,
        draws: Sequence[Draw],
        asks: Sequence[Ask],
        keep: bool,
        normalise: bool,
    ) -> Drawn:
        tokens, wait = self._host.draw(self._here(logits), draws, asks, keep, normalise)
        return Drawn(self.card.upload(tokens), wait)

    def sample(self, logits: Tensor, draws: Sequence[Draw], keep: bool = False) -> list[int]:
        tokens = self._host.sample(rows := self._here(logits), draws, keep)
        if keep or any(draw.mask for draw in draws):
            self.card.upload(rows, logits)
        return tokens

    def score(self, logits: Tensor, asks: Sequence[Ask], normalise: bool = True) -> list[Logprobs]:
        return self._host.score(self._here(logits), asks, normalise)

    def _here(self, logits: Tensor) -> Tensor:
        return self.card.download(logits).wait()
