"""Requests, outputs and reports, as they cross between the server's processes."""

from bisect import bisect_left
from typing import Literal, NamedTuple

from msgspec import Struct, field

from stoker.config import CacheDtype, Dtype
from stoker.logs import size


class Vocabulary(Struct, frozen=True):
    folder: str  # Of the tokenizer.
    end_ids: tuple[int, ...]
    checksums: tuple[tuple[str, bytes], ...] = ()  # Of its files, as the front read them.
    mode: Literal["auto", "hf"] = "auto"


# Keywords that Stoker adds to the schemas in a grammar for tools.
SCHEMA_OWNER = "x-stoker-owner"  # Whose schema it is, for errors.
UNQUOTED = "x-stoker-unquoted"  # It becomes a terminal, in which a string has no quotes.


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
    stop_ids: tuple[int, ...] = ()  # The request's own. Like an end, each may follow a whole match.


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
    # These five come from the generation config. Unlike the request's rules, they see the prompt.
    min_length: int = 0
    suppressed_ids: tuple[int, ...] = ()
    begin_suppressed_ids: tuple[int, ...] = ()  # For the first token only.
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()  # On the last of several ids.
    no_repeat_ngram_size: int = 0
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


class Sibling(Struct, array_like=True):
    """Another choice of a Submit's prompt. It shares the prompt, the pictures and the rules."""

    id: int
    seed: int
    output: list[int] = []
    scored: int = 0
    alone: bool = False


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
    group: int | None = None  # Equal for the sequences of a request, which share its fair share.
    siblings: list[Sibling] = []


class Abort(Struct, tag=True):
    ids: list[int]


Ending = Literal["stop", "length", "not_finite", "all_masked", "grammar_failed", "stalled"]


class Output(Struct, array_like=True, gc=False):
    id: int
    token: int | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # The next ones, from the second token on.
    ending: Ending | None = None
    cached: int = 0  # Prompt tokens that were not computed.
    loaded: int = 0  # Those of them that came from the store.


class Prefill(NamedTuple):
    """Positions of a prompt that a step computed. Those before its first were cached."""

    id: int
    start: int
    stop: int
    loaded: int = 0  # Cached tokens that came from the store.


class Work(Struct):
    """What a replica has done since its last message, and what it holds now."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0  # The share of the pool that running sequences hold.
    tokens: int = 0  # Computed in this step.
    # As vLLM counts a step: prompt tokens computed for the first time, and tokens generated.
    iteration_tokens: int = 0
    seconds: float = 0
    prefills: list[Prefill] = []
    prefill_seconds: float = 0  # Of their step. Unlike `seconds`, every front is told.
    preemptions: int = 0
    preempted: list[int] = []  # Those of the sequences that belong to the front which is told.
    started: list[int] = []  # Sequences that began in this step, or began again.
    guesses: list[tuple[int, int]] = []  # How many were made and how many kept, by sequence.


class Stepped(Struct, tag=True):
    outputs: list[Output]
    work: Work


ToReplica = Submit | Abort
FRONT_SHIFT = 40  # A sequence's id begins with the serial of its front.


# What a front is told of the model and the store.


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
