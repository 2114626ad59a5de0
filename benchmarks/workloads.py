"""The work that servers are compared on."""

import math

from msgspec import Struct

SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 0.95, "ignore_eos": True}


class Workload(Struct, frozen=True):
    requests: int
    concurrency: int
    prompt: int
    output: int
    counts_prompt: bool = False

    @property
    def tokens(self) -> int:
        """Those that count towards throughput."""
        return self.requests * (self.output + (self.prompt if self.counts_prompt else 0))

    @property
    def counted(self) -> str:
        return "total tokens" if self.counts_prompt else "output tokens"

    @property
    def context(self) -> int:
        """With a little to spare in each slot, and in the multiples that servers round to."""
        return self.concurrency * math.ceil((self.prompt + self.output + 16) / 256) * 256


WORKLOADS = {
    "single": Workload(requests=3, concurrency=1, prompt=32, output=128),
    "batch": Workload(requests=32, concurrency=16, prompt=128, output=128),
    "long": Workload(requests=4, concurrency=4, prompt=4096, output=10, counts_prompt=True),
}
WARM_UP = Workload(requests=1, concurrency=1, prompt=32, output=8)
