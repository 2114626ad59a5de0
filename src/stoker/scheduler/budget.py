"""How much one step may do.

A count of tokens cannot keep streams moving: the same 2,048 take 20 ms on one machine and 20 s on
another. So steps are also cut by time, from the speed of the last ones. Chunking changes no
result, so the clock decides nothing that a client can see but latency.
"""

import math

# A step aims at this long while streams wait for it, and otherwise at this long, so that new
# requests and aborts are still noticed.
STREAMING_SECONDS = 0.4
QUIET_SECONDS = 1.0
# Fewer rows than this leave the arithmetic units waiting for memory.
MIN_CHUNK = 32


class Pace:
    """Measures work in tokens at position 0. At `keys_per_token` of context, a token costs two."""

    def __init__(self, keys_per_token: float) -> None:
        self._keys_per_token = keys_per_token
        self._rate: float | None = None  # Work a second.
        self.token_seconds = QUIET_SECONDS  # Of a step of one token: a guess until there is a rate.

    def work(self, start: int, count: int) -> float:
        return count * (1 + (start + count / 2) / self._keys_per_token)

    def tokens_for(self, work: float, start: int) -> int:
        """The inverse of `work`."""
        base = self._keys_per_token + start
        return int(math.sqrt(base * base + 2 * max(work, 0) * self._keys_per_token) - base)

    def seconds(self, start: int, count: int) -> float:
        return self.work(start, count) / (self._rate or MIN_CHUNK / self.token_seconds)

    def allowance(self, streaming: bool) -> float:
        if self._rate is None:
            return MIN_CHUNK
        return self._rate * (STREAMING_SECONDS if streaming else QUIET_SECONDS)

    def observe(self, tokens: int, work: float, seconds: float) -> None:
        # A small step is bound by memory, and says little about the speed of a large one.
        if tokens >= MIN_CHUNK and seconds > 0:
            rate = work / seconds
            self._rate = min(rate, (rate + (self._rate or rate)) / 2)  # Quick down, slow up.


class Budget:
    """What is left of one step."""

    def __init__(self, tokens: int, pace: Pace | None, streaming: bool) -> None:
        self.size = self.tokens = tokens
        self._pace = pace
        self._work = pace.allowance(streaming) if pace else math.inf
        self.prefilled = 0

    def offer(self, start: int, wanted: int) -> int:
        """Up to `wanted` tokens from position `start` on. Time never refuses a single one."""
        count = min(wanted, self.tokens)
        if self._pace and wanted > 1:
            affordable = self._pace.tokens_for(self._work, start)
            count = min(count, max(affordable, MIN_CHUNK - self.prefilled))
        return count

    def take(self, start: int, count: int, *, prompt: bool) -> None:
        self.tokens -= count
        if prompt:
            self.prefilled += count
        if self._pace:
            self._work -= self._pace.work(start, count)

    def refund(self, start: int, count: int, *, prompt: bool) -> None:
        self.tokens += count
        if prompt:
            self.prefilled -= count
        if self._pace:
            self._work += self._pace.work(start, count)
