"""All that crosses between the server's processes."""

from bisect import bisect_left
from typing import Literal

from msgspec import Struct, field

from stoker.config import CacheDtype, Config, Dtype, StoreConfig
from stoker.logs import size


class Vocabulary(Struct, frozen=True):
    folder: str  # Of the tokenizer.
    end_ids: tuple[int, ...]


class Grammar(Struct, frozen=True):
    """What an answer must look like, as the client wrote it. Only a matcher's process reads it."""

    kind: Literal["json", "regex", "choice", "grammar"]
    text: str  # A schema and a list of choices are JSON.
    whitespace: str  # A pattern for what may stand between two parts of JSON.
    closed_objects: bool = False  # Whether additionalProperties is false where it is not given.


class Thinking(Struct, frozen=True):
    """How this model reasons before it answers. A constraint holds only after that."""

    opening: str
    closing: str
    opened: bool  # The output starts inside. Otherwise the model may open it, or not reason.


class Guidance(Struct, frozen=True):
    """The rules that depend on the text so far."""

    vocabulary: Vocabulary
    grammar: Grammar | None
    thinking: Thinking | None = None
    budget: int | None = None  # Tokens of reasoning, after which its closing is forced.


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one sequence chooses its tokens and when it ends. Admission has checked all of it."""

    max_tokens: int
    seed: int = 0  # Unsigned, 64 bits.
    temperature: float = 1.0  # 0: greedy.
    top_k: int = 0  # 0: all.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    allowed_ids: tuple[int, ...] = ()  # Empty: all.
    bias: tuple[tuple[int, float], ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    guidance: Guidance | None = None
    logprobs: int | None = None  # How many alternatives to report.
    logprob_ids: tuple[int, ...] = ()  # Report these in place of the likeliest.
    prompt_logprobs: int | None = None


class Logprobs(Struct, array_like=True, gc=False):
    """One token's score, and its alternatives."""

    value: float
    rank: int
    ids: list[int]
    values: list[float]


# Between a front and a replica.


class Picture(Struct, frozen=True):
    """One input of the vision tower, and the run of prompt tokens that its output replaces."""

    start: int
    stop: int
    digest: bytes  # Of the pixels.
    pixels: bytes  # [side, side, 3], in RGB.


class Submit(Struct, tag=True):
    """A whole sequence. Any replica can take it up from here, with the same result."""

    id: int
    tokens: list[int]  # The prompt, then the output so far.
    prompt_length: int
    sampling: Sampling
    salt: str | None = None
    priority: int = 0
    scored: int = 0  # Prompt logprobs that were already delivered.
    alone: bool = False  # Share no step until the next token: it may be what killed a worker.
    pictures: list[Picture] = []  # In order of position.


class Abort(Struct, tag=True):
    ids: list[int]


Ending = Literal["stop", "length", "not_finite", "all_masked", "grammar_failed"]


class Output(Struct, array_like=True, gc=False):
    id: int
    token: int | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # The next ones, from the second token on.
    ending: Ending | None = None
    cached: int = 0  # Prompt tokens that were not computed.
    loaded: int = 0  # Those of them that came from the store.


class Work(Struct):
    """What a replica has done since its last message, and what it holds now."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0  # The share of the pool that running sequences hold.
    tokens: int = 0  # Computed in this step.
    seconds: float = 0
    preemptions: int = 0
    started: list[int] = []  # Sequences that began in this step, or began again.
    guesses: list[tuple[int, int]] = []  # How many were made and how many kept, by sequence.


class Stepped(Struct, tag=True):
    outputs: list[Output]
    work: Work


ToReplica = Submit | Abort
FRONT_SHIFT = 40  # A sequence's id begins with the serial of its front.


# Between the supervisor and its children.


class ModelFacts(Struct, frozen=True):
    """What a front must know of the loaded model."""

    max_len: int
    input_ids: int  # Rows of the embedding table.
    output_ids: int  # Width of the logits.


class PoolPlan(Struct, frozen=True, kw_only=True):
    """The part of the cache for layers of one kind. A unit is a block, or a slot of state."""

    window: int = 0  # 0: a sequence keeps all its blocks.
    recurrent: bool = False
    unit_bytes: int
    units: int
    request_units: int  # The least with which a request of full length can run.


class MemoryPlan(Struct, frozen=True, kw_only=True):
    """Sizes are in bytes."""

    device: str
    dtype: Dtype
    quantization: str | None
    cache_dtype: CacheDtype
    parameters: int
    memory: int
    weights: int
    activations: int
    runtime: int
    block_size: int
    pools: list[PoolPlan]
    max_len: int
    step_tokens: int

    @property
    def cache(self) -> int:
        return sum(pool.units * pool.unit_bytes for pool in self.pools)

    @property
    def blocks(self) -> int:
        return self.pools[0].units

    @property
    def token_bytes(self) -> int:
        """What each token adds to a long request."""
        first = self.pools[0]
        return 0 if first.window or first.recurrent else first.unit_bytes // self.block_size

    @property
    def fixed_bytes(self) -> int:
        """What a long request needs whatever its length: its windows and states."""
        bounded = [pool for pool in self.pools if pool.window or pool.recurrent]
        return sum(pool.request_units * pool.unit_bytes for pool in bounded)

    @property
    def full_requests(self) -> int:
        return min(pool.units // pool.request_units for pool in self.pools)

    @property
    def cache_tokens(self) -> int:
        if self.token_bytes:
            return self.blocks * self.block_size
        return self.full_requests * self.max_len

    @property
    def used(self) -> int:
        return self.weights + self.cache + self.activations + self.runtime

    @property
    def summary(self) -> str:
        return (
            f"{self.quantization or self.dtype}, {self.device}; weights {size(self.weights)}, "
            f"KV cache {size(self.cache)} for {self.cache_tokens:,} tokens, "
            f"context {self.max_len:,}"
        )


class InFlight(Struct, frozen=True):
    """Positions of one sequence that a step was computing."""

    id: int
    start: int
    stop: int


class Vitals(Struct, frozen=True):
    count: int = 0  # Moves with every small piece of work.
    phase: int = 0
    patience: int = 0  # Moves while it waits for other ranks.
    awaited: tuple[int, int] = (0, 0)  # Which, as a range.


Role = Literal["supervisor", "front", "weight holder", "worker", "store"]
Kind = Literal[
    "refusal", "exception", "hang", "frozen", "out of memory", "killed", "crash", "unreachable"
]


class Failure(Struct, kw_only=True):
    role: Role
    rank: int | None
    pid: int | None
    kind: Kind
    what: str  # Completes "The worker ...".
    phase: str
    in_flight: list[InFlight]
    stack: str
    machine: str | None = None  # None: this one.
    waiting: list[int] = []  # Other ranks, which were only waiting.

    @property
    def from_outside(self) -> bool:
        """Whether it looks like an operator's act, and not like the work of a request."""
        return self.kind in ("frozen", "killed", "unreachable")


class Post(Struct, frozen=True):
    """Where a rank runs."""

    rank: int = 0
    neighbours: int = 1  # The machine is divided among this many.
    index: int | None = None  # Which part is this rank's, if we choose that.
    address: str = "127.0.0.1"
    threads: int | None = None  # What a cluster has set aside for it.


class Start(Struct, tag=True):
    """For a front, the listening socket and the fronts' common memory travel with this message."""

    config: Config
    folders: list[str]  # Of `config.models`.
    tokenizer_folder: str | None
    post: Post = Post()
    again: bool = False  # A holder's predecessor may not have let go of its device yet.
    seat: int = 0  # Which of the fronts. A successor has the same.
    serial: int = 0  # Of a front. No other ever has the same.


class Failed(Struct, tag=True):
    """Last words. Without a traceback they are a refusal that explains itself."""

    text: str
    traceback: str = ""
    usage: bool = False
    out_of_memory: bool = False


# With the holder of the weights.


class Planned(Struct, tag=True):
    facts: ModelFacts
    plan: MemoryPlan


class Load(Struct, tag=True):
    folders: list[str]
    only_check: bool = False
    plan: MemoryPlan | None = None  # The leader's, which all ranks that step together must share.


class Loaded(Struct, tag=True):
    digest: bytes = b""  # With a store: of all that shapes this rank's results.


class Fork(Struct, tag=True):
    """The new worker's channel and pulse travel with this message."""

    serial: int


class Forked(Struct, tag=True):
    serial: int
    pid: int


class Exited(Struct, tag=True):
    pid: int
    status: int  # Negative: a signal.


# With a worker.


class Wire(Struct, tag=True):
    """A connection travels with this message, or the memory of a group."""

    to: Literal["rank", "front", "store", "team", "everyone"]
    number: int = 0  # The rank, or the front's serial.


class Meet(Struct, tag=True):
    """All wires to other ranks have come."""

    digests: list[bytes] = []  # Of all ranks that step together, as they were loaded.
    shortages: int = 0  # Of memory, that have ended their workers. Each halves the steps.


class Announce(Struct, tag=True):
    """Passed on to every rank that steps with the sender."""

    key: str
    value: bytes


class Ready(Struct, tag=True):
    pass


# With a front.


class Checked(Struct, tag=True):
    """The tokenizer, the template and the HTTP settings are usable."""


class Attach(Struct, tag=True):
    """A connection to the replica's leader travels with this message."""

    facts: ModelFacts
    plan: MemoryPlan
    pids: list[int]  # By rank.
    replica: int = 0


class Serving(Struct, tag=True):
    pass


class Lost(Struct, tag=True):
    """A worker has gone, and its replicas are starting again."""

    in_flight: list[InFlight]
    from_outside: bool
    kind: str  # Of failure: a word such as "hang" or "killed".
    replicas: tuple[int, ...] = (0,)
    rank: int = 0
    pid: int | None = None  # None: the worker had not come up.


class Judged(Struct, tag=True):
    resumed: int
    suspects: int
    convicted: bool
    advanced: bool  # Whether any request got further under the lost worker.
    narrowed: bool


class Drain(Struct, tag=True):
    """Take no more work, end what is left after `seconds` with `reason`, and exit."""

    seconds: float
    reason: str


# With the store.

TierState = Literal["starting", "ok", "read-only", "set aside"]


class TierReport(Struct):
    name: str  # "memory", or a directory.
    state: TierState = "ok"
    used: int | None = None  # None: not counted.
    capacity: int | None = None
    read_bytes: int = 0
    written_bytes: int = 0
    dropped: int = 0  # Writes.
    corrupt: int = 0
    errors: int = 0


STORE_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class Timings(Struct):
    """A histogram over STORE_SECONDS."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(STORE_SECONDS) + 1))
    seconds: float = 0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(STORE_SECONDS, seconds)] += 1
        self.seconds += seconds


class StoreReport(Struct, tag=True):
    """Since the server started. The supervisor passes it to the fronts."""

    tiers: list[TierReport] = []
    lookups: Timings = field(default_factory=Timings)
    loads: Timings = field(default_factory=Timings)
    late: int = 0  # Loads that a worker gave up.
    unsent: int = 0  # Writes that a worker dropped.
    restarts: int = 0
    up: bool = True


class OpenStore(Struct, tag=True):
    settings: StoreConfig
    spare: int  # Memory that the plan leaves for it.
    so_far: StoreReport  # Of its predecessors.


class Settled(Struct, tag=True):
    """The settings, now that their file has answered."""

    settings: StoreConfig


class Note(Struct, tag=True):
    """A line for the log, from a process that has none."""

    level: int
    text: str


ToChild = (
    (Start | Load | Fork | Wire | Meet | Announce)
    | (Attach | Lost | Drain)
    | (OpenStore | StoreReport)
)
ToSupervisor = (
    (Failed | Planned | Loaded | Forked | Exited | Announce | Ready)
    | (Checked | Serving | Judged)
    | (StoreReport | Settled | Note)
)
