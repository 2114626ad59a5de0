"""Messages between an API server and an engine core: requests in, tokens and statistics out."""

from typing import Literal, NamedTuple

from msgspec import Struct

# The bits of a request id from this one up hold the instance id of the API server that sent it.
FRONT_SHIFT = 40

# Keywords that Stoker adds to the JSON schemas inside a tool-call grammar.
SCHEMA_OWNER = "x-stoker-owner"  # Says whose schema it is, for error messages.
UNQUOTED = "x-stoker-unquoted"  # The schema becomes a terminal, in which a string has no quotes.


class Vocabulary(Struct, frozen=True):
    """What a grammar helper process needs in order to load the API server's tokenizer."""

    folder: str  # The tokenizer's directory.
    end_ids: tuple[int, ...]
    checksums: tuple[tuple[str, bytes], ...] = ()  # Of its files, as the API server read them.
    mode: Literal["auto", "hf"] = "auto"


class Grammar(Struct, frozen=True):
    """A structured output constraint, as the client wrote it. Only grammar helpers parse it."""

    kind: Literal["json", "regex", "choice", "grammar"]
    text: str  # JSON, for a schema or a list of choices.
    whitespace: str  # A regex for what may stand between two JSON tokens.
    closed_objects: bool = False  # Whether additionalProperties defaults to false.


class Thinking(Struct, frozen=True):
    """The markers around a model's reasoning. A grammar applies only after the end marker."""

    opening: str
    closing: str
    opened: bool  # If false, the model may write the start marker itself, or not reason at all.


class Guidance(Struct, frozen=True):
    """The constraints that depend on the text generated so far: grammar and reasoning budget."""

    vocabulary: Vocabulary
    grammar: Grammar | None
    thinking: Thinking | None = None
    budget: int | None = None  # After this many reasoning tokens, the end marker is forced.
    # The request's own stop tokens. Like EOS, each is allowed once the grammar is complete.
    stop_ids: tuple[int, ...] = ()


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One sequence's sampling parameters, with the defaults filled in and every value checked."""

    max_tokens: int
    seed: int = 0  # Unsigned, 64 bits.
    temperature: float = 1.0  # 0 means greedy.
    top_k: int = 0  # 0 means no limit.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    allowed_ids: tuple[int, ...] = ()  # Empty allows every token.
    bias: tuple[tuple[int, float], ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    # These five come from the generation config. Unlike the request's rules, they see the prompt.
    min_length: int = 0
    suppressed_ids: tuple[int, ...] = ()
    begin_suppressed_ids: tuple[int, ...] = ()  # For the first output token only.
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()  # Biases the last of the ids.
    no_repeat_ngram_size: int = 0
    guidance: Guidance | None = None
    logprobs: int | None = None  # How many top logprobs to report.
    logprob_ids: tuple[int, ...] = ()  # Tokens to report in place of the most likely ones.
    prompt_logprobs: int | None = None


class Logprobs(Struct, array_like=True, gc=False):
    """One token's logprob and rank, and the top logprobs at its position."""

    value: float
    rank: int
    ids: list[int]
    values: list[float]


class Picture(Struct, frozen=True):
    """One input of the vision encoder, and the placeholder tokens that its embeddings replace."""

    start: int
    stop: int
    digest: bytes  # A hash of the pixels.
    pixels: bytes  # [side, side, 3], in RGB.


class Sibling(Struct, array_like=True):
    """A further choice (n > 1) of an EngineCoreRequest, with its prompt, images and parameters."""

    id: int
    seed: int
    output: list[int] = []
    scored: int = 0
    alone: bool = False


class Submit(Struct, tag=True):
    """Adds a sequence, new or resumed. Any replica continues it with the same result."""

    id: int
    tokens: list[int]  # The prompt, then the output so far.
    prompt_length: int
    sampling: Sampling
    salt: str | None = None
    priority: int = 0
    scored: int = 0  # Prompt logprobs that the API server already has.
    alone: bool = False  # A suspected poison request runs in its own batch until its next token.
    pictures: list[Picture] = []  # In order of position.
    # The same for all sequences of one client request, which fair scheduling counts as one.
    group: int | None = None
    siblings: list[Sibling] = []


class Abort(Struct, tag=True):
    """Removes sequences from the engine core. Unknown ids are ignored."""

    ids: list[int]


ToReplica = Submit | Abort

Ending = Literal["stop", "length", "not_finite", "all_masked", "grammar_failed", "stalled"]


class Output(Struct, array_like=True, gc=False):
    """What a step produced for one sequence: a token, prompt logprobs or a finish reason."""

    id: int
    token: int | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # Those not yet sent. The first token has none.
    ending: Ending | None = None
    cached: int = 0  # Prompt tokens that were cache hits.
    loaded: int = 0  # The cache hits that were loaded from the KV store.


class Prefill(NamedTuple):
    """The prompt positions that one step computed. Those before the first chunk were cache hits."""

    id: int
    start: int
    stop: int
    loaded: int = 0  # The cache hits that were loaded from the KV store.


class Work(Struct):
    """An engine core's current load, and what it has done since its last message."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0  # The fraction of the KV cache that running sequences hold.
    tokens: int = 0  # Computed in this step.
    # As vLLM counts a step: prompt tokens computed for the first time, and tokens generated.
    iteration_tokens: int = 0
    seconds: float = 0
    prefills: list[Prefill] = []
    # The step's duration again. Every API server gets this, while only one gets `step_seconds`.
    prefill_seconds: float = 0
    preemptions: int = 0
    preempted: list[int] = []  # Only sequences of the API server that receives this.
    started: list[int] = []  # Sequences that were first scheduled, or resumed, in this step.
    guesses: list[tuple[int, int]] = []  # Draft tokens proposed and accepted, for each sequence.


class Stepped(Struct, tag=True):
    """One step's results for one API server."""

    outputs: list[Output]
    work: Work
