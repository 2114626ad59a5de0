"""The back end for Ascend NPUs."""

from collections.abc import Sequence

from torch import Tensor

from stoker.config import CacheDtype
from stoker.errors import UsageError
from stoker.messages import Logprobs
from stoker.ops.interface import Ask, CacheKind, Card, Draw, Drawn, Ops
from stoker.ops.reference import ReferenceOps
from stoker.pulse import Pulse


class AscendOps(ReferenceOps):
    """The reference operations on an NPU. Sampling runs on the host, which has 64-bit floats."""

    def __init__(self, device: Card, host: Ops) -> None:
        super().__init__(1, device)
        self.description = f"{device.device} ({device.name}) with reference operations (untuned)"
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
        tokens, wait = self._host.draw(self._to_host(logits), draws, asks, keep, normalise)
        return Drawn(self.card.upload(tokens), wait)

    def sample(self, logits: Tensor, draws: Sequence[Draw], keep: bool = False) -> list[int]:
        rows = self._to_host(logits)
        tokens = self._host.sample(rows, draws, keep)
        if keep or any(params.mask for params in draws):  # Both change the logits in place.
            self.card.upload(rows, logits)
        return tokens

    def score(self, logits: Tensor, asks: Sequence[Ask], normalise: bool = True) -> list[Logprobs]:
        return self._host.score(self._to_host(logits), asks, normalise)

    def _to_host(self, logits: Tensor) -> Tensor:
        return self.card.download(logits).wait()
