from collections.abc import Sequence

from stoker.ops._kernels.base import View

class Draw:
    def __init__(self, *fields_of_the_interface_draw: object) -> None: ...

class Ask:
    def __init__(self, row: int, token: int, count: int, named: Sequence[int], /) -> None: ...

class Score:
    value: float
    rank: int
    top_ids: list[int]
    top_values: list[float]

class SamplingCalls:
    def sample(self, logits: View, draws: Sequence[Draw], keep: bool, /) -> list[int]: ...
    def score(self, logits: View, asks: Sequence[Ask], normalise: bool, /) -> list[Score]: ...
