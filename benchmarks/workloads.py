"""The workloads that servers are compared on."""

from agent_tasks import Task
from msgspec import Struct

from stoker.intmath import round_up

SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 0.95, "ignore_eos": True}


class Workload(Struct, frozen=True):
    """A number of requests of one shape. `prompt` and `output` are lengths in tokens."""

    requests: int
    concurrency: int
    prompt: int
    output: int
    counts_prompt: bool = False
    prefix: int = 0  # The length of a cached prefix that comes before every prompt.
    # If set, requests are chats, the lengths are upper bounds, and only decoding is timed.
    task: Task | None = None

    @property
    def tokens(self) -> int:
        """The tokens that count towards throughput."""
        return self.requests * (self.output + (self.prompt if self.counts_prompt else 0))

    @property
    def counted(self) -> str:
        if self.task:
            return "decoded tokens"
        return "total tokens" if self.counts_prompt else "output tokens"

    @property
    def context(self) -> int:
        """The context for all concurrent requests, with some slack, in multiples of 256."""
        return self.concurrency * round_up(self.prefix + self.prompt + self.output + 16, 256)


WORKLOADS = {
    "single": Workload(requests=3, concurrency=1, prompt=32, output=128),
    "batch": Workload(requests=32, concurrency=16, prompt=128, output=128),
    "long": Workload(requests=4, concurrency=4, prompt=4096, output=10, counts_prompt=True),
    "prefix": Workload(requests=16, concurrency=16, prompt=8, output=64, prefix=4096),
    "edit": Workload(requests=3, concurrency=1, prompt=512, output=320, task="edit"),
    "schema": Workload(requests=3, concurrency=1, prompt=128, output=320, task="schema"),
    # Shows what the prefix adds to the time per token.
    "no-prefix": Workload(requests=16, concurrency=16, prompt=8, output=64),
}
WARM_UP = Workload(requests=1, concurrency=1, prompt=32, output=8)
