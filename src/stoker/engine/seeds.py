"""The seeds of requests that bring none."""

import random
from contextvars import ContextVar

# Set by a caller whose request's seeds must not depend on the requests before it.
request_seeds: ContextVar[random.Random] = ContextVar("request_seeds")


class Seeds:
    def __init__(self, seed: int | None, serial: int) -> None:
        """`serial` numbers the API servers, so that no two of them draw the same seeds."""
        self._own = random.Random(f"{seed} {serial}" if seed is not None and serial else seed)

    def draw(self) -> int:
        return request_seeds.get(self._own).getrandbits(64)
