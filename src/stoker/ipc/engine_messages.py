"""Messages between an API server and an engine core: requests in, tokens and statistics out."""

from itertools import pairwise
from typing import Literal, NamedTuple, Self

from msgspec import Struct

from stoker.config import PoolingTask, Secret
from stoker.ipc.lora_messages import AdapterPart, AdapterRef, FetchAdapterPart

# The bits of a request id from this one up hold the instance id of the API server that sent it.
INSTANCE_ID_SHIFT = 40

# Keywords that Stoker adds to the JSON schemas inside a tool-call grammar.
SCHEMA_OWNER_KEYWORD = "x-stoker-owner"  # Says whose schema it is, for error messages.
UNQUOTED_KEYWORD = (
    "x-stoker-unquoted"  # The schema becomes a terminal, in which a string has no quotes.
)


class Vocabulary(Struct, frozen=True):
    """What a grammar helper process needs in order to load the API server's tokenizer."""

    directory: str  # The tokenizer's directory.
    eos_token_ids: tuple[int, ...]
    checksums: tuple[tuple[str, bytes], ...] = ()  # Of its files, as the API server read them.
    tokenizer_mode: Literal["auto", "hf"] = "auto"


class Grammar(Struct, frozen=True):
    """A structured output constraint, as the client wrote it. Only grammar helpers parse it."""

    kind: Literal["json", "regex", "choice", "grammar"]
    text: str  # JSON, for a schema or a list of choices.
    whitespace_pattern: str  # A regex for what may stand between two JSON tokens.
    disable_additional_properties: bool = False  # Whether additionalProperties defaults to false.
    prefix: str = ""  # A Lark expression for what must come before the constrained text.


class ReasoningConfig(Struct, frozen=True):
    """The markers around a model's reasoning. A grammar applies only after the end marker."""

    start_marker: str
    end_marker: str
    starts_in_reasoning: (
        bool  # If false, the model may write the start marker itself, or not reason at all.
    )


class StructuredOutputSpec(Struct, frozen=True):
    """The constraints that depend on the text generated so far: grammar and reasoning budget."""

    vocabulary: Vocabulary
    grammar: Grammar | None
    reasoning: ReasoningConfig | None = None
    thinking_token_budget: int | None = (
        None  # After this many reasoning tokens, the end marker is forced.
    )
    # The request's own stop tokens. Like EOS, each is allowed once the grammar is complete.
    stop_token_ids: tuple[int, ...] = ()


class ResolvedSampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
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
    stop_token_ids: frozenset[int] = frozenset()
    allowed_token_ids: tuple[int, ...] = ()  # Empty allows every token.
    logit_bias: tuple[tuple[int, float], ...] = ()
    bad_words_token_ids: tuple[tuple[int, ...], ...] = ()
    # These five come from the generation config. Unlike the request's rules, they see the prompt.
    min_length: int = 0
    suppress_token_ids: tuple[int, ...] = ()
    begin_suppress_token_ids: tuple[int, ...] = ()  # For the first output token only.
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()  # Biases the last of the ids.
    no_repeat_ngram_size: int = 0
    structured_output: StructuredOutputSpec | None = None
    logprobs: int | None = None  # How many top logprobs to report.
    logprob_token_ids: tuple[int, ...] = ()  # Tokens to report in place of the most likely ones.
    prompt_logprobs: int | None = None


class ResolvedPooling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What to make of one input's hidden states, with the defaults filled in and checked."""

    task: PoolingTask
    use_activation: bool = True  # Normalize an embedding, or turn logits into probabilities.
    dimensions: int | None = None  # Cut an embedding to this many values, before normalizing it.
    num_excluded_tokens: int = 0  # Of a prompt that the model leaves out of its pooling.
    second_segment_start: int | None = None  # In a pair of texts, the first token of type 1.


class Logprobs(Struct, array_like=True, gc=False):
    """One token's logprob and rank, and the top logprobs at its position."""

    logprob: float
    rank: int
    # Tuples, which the garbage collector stops tracking. Lists would set off full collections.
    top_token_ids: tuple[int, ...]
    top_logprobs: tuple[float, ...]


class Array(Struct, frozen=True, array_like=True):
    """A contiguous array, in a form that needs neither torch nor NumPy."""

    dtype: str  # A name that both of them know, such as "float32".
    shape: tuple[int, ...]
    data: bytes


class MultiModalItem(Struct, frozen=True):
    """One input of the multimodal encoder, and the placeholder tokens that its embeddings replace.

    `start` is the position of its first placeholder, and `stop` the one after its last.
    """

    start: int
    stop: int
    digest: bytes  # A hash of the arrays.
    arrays: dict[str, Array]  # By the names that the encoder knows, such as "pixel_values".
    # The runs of ordinary tokens between its placeholders, such as a separator after each row of
    # patches. Each is a start and a stop, counted from the item's start.
    gaps: tuple[tuple[int, int], ...] = ()
    # For M-RoPE, the rows and columns that its placeholders form. The digest covers them.
    grid: tuple[int, int] | None = None

    @classmethod
    def from_runs(
        cls,
        runs: list[range],
        digest: bytes,
        arrays: dict[str, Array],
        grid: tuple[int, int] | None = None,
    ) -> Self:
        """The item whose `placeholder_runs` are these."""
        start = runs[0].start
        gaps = tuple((before.stop - start, after.start - start) for before, after in pairwise(runs))
        return cls(start, runs[-1].stop, digest, arrays, gaps, grid)

    @property
    def num_embeds(self) -> int:
        return self.stop - self.start - sum(stop - start for start, stop in self.gaps)

    @property
    def placeholder_runs(self) -> list[range]:
        """The positions in the prompt that its embeddings replace, in order."""
        edges = [self.start, *(self.start + edge for gap in self.gaps for edge in gap), self.stop]
        return list(map(range, edges[::2], edges[1::2]))


class SiblingRequest(Struct, array_like=True):
    """A further choice (n > 1) of an EngineCoreRequest, with its prompt, images and parameters."""

    request_id: int
    seed: int
    output_token_ids: list[int] = []
    num_prompt_logprobs_sent: int = 0
    isolated: bool = False


class TransferSource(Struct, frozen=True):
    """The prefill server that has a prompt's blocks, from a ticket whose signature was good."""

    host: str
    port: int
    grant: bytes
    key: Secret  # The grant's, in hex.


class KVTransfer(Struct, frozen=True):
    """A request's part in KV transfer."""

    exports: bool = False  # Whether a decode server will ask for its blocks.
    source: TransferSource | None = None


class EngineCoreRequest(Struct, tag=True):
    """Adds a sequence, new or resumed. Any replica continues it with the same result."""

    request_id: int
    all_token_ids: list[int]  # The prompt, then the output so far.
    num_prompt_tokens: int
    sampling: ResolvedSampling
    cache_salt: str | None = None
    priority: int = 0
    num_prompt_logprobs_sent: int = 0  # Prompt logprobs that the API server already has.
    isolated: bool = False  # A suspected poison request runs in its own batch until its next token.
    mm_items: list[MultiModalItem] = []  # In order of position.
    # The same for all sequences of one client request, which fair scheduling counts as one.
    group_id: int | None = None
    siblings: list[SiblingRequest] = []
    # If set, the sequence generates nothing, and ends with one output that has `pooling_output`.
    pooling: ResolvedPooling | None = None
    kv_transfer: KVTransfer | None = None
    adapter: AdapterRef | None = None


class AbortRequests(Struct, tag=True):
    """Removes sequences from the engine core. Unknown ids are ignored."""

    request_ids: list[int]


ToEngineCore = EngineCoreRequest | AbortRequests | AdapterPart

FinishReason = Literal[
    "stop",
    "length",
    "not_finite",
    "all_masked",
    "grammar_failed",
    "encoder_failed",
    "stalled",
    "abort",
]


class EngineCoreOutput(Struct, array_like=True, gc=False):
    """What a step produced for one sequence: a token, prompt logprobs or a finish reason."""

    request_id: int
    new_token_id: int | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # Those not yet sent. The first token has none.
    finish_reason: FinishReason | None = None
    num_cached_tokens: int = 0  # Prompt tokens that were cache hits.
    num_external_tokens: int = 0  # The cache hits that were loaded from the KV store.
    # In float32: a vector, or for a token task a row for each token. It comes with "stop".
    pooling_output: Array | None = None


class PrefillChunk(NamedTuple):
    """The prompt positions that one step computed. Those before the first chunk were cache hits."""

    request_id: int
    start: int
    stop: int
    num_external_tokens: int = 0  # The cache hits that were loaded from the KV store.


class SchedulerStats(Struct):
    """An engine core's current load, and what it has done since its last message."""

    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    kv_cache_usage: float = 0  # The fraction of the KV cache that running sequences hold.
    num_scheduled_tokens: int = 0  # Computed in this step.
    # As vLLM counts a step: prompt tokens computed for the first time, and tokens generated.
    num_iteration_tokens: int = 0
    step_seconds: float = 0
    prefill_chunks: list[PrefillChunk] = []
    # The step's duration again. Every API server gets this, while only one gets `step_seconds`.
    prefill_seconds: float = 0
    num_preemptions: int = 0
    preempted_ids: list[int] = []  # Only sequences of the API server that receives this.
    started_ids: list[int] = []  # Sequences that were first scheduled, or resumed, in this step.
    spec_decode_counts: list[
        tuple[int, int]
    ] = []  # Draft tokens proposed and accepted, for each sequence.


class RequestsStarted(Struct, tag=True):
    """Names the sequences that are about to run their first step. Sent with --max-queue-time."""

    request_ids: list[int]


class EngineCoreOutputs(Struct, tag=True):
    """One step's results for one API server."""

    outputs: list[EngineCoreOutput]
    scheduler_stats: SchedulerStats


FromEngineCore = EngineCoreOutputs | RequestsStarted | FetchAdapterPart
