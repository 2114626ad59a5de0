"""The engine's request and output types, which every protocol translates to and from."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from msgspec import Struct

from stoker.engine.client_input import ClientInput
from stoker.engine.lora.adapter import Adapter
from stoker.errors import RequestError
from stoker.ipc.engine_messages import (
    KVTransfer,
    Logprobs,
    MultiModalItem,
    ReasoningConfig,
    ResolvedSampling,
)
from stoker.multimodal.inputs import MultiModalPrompt
from stoker.outputs import WeightVersionSpan
from stoker.text.stop_strings import Segmenter

Prompt = str | list[int] | MultiModalPrompt
SegmenterFactory = Callable[[], Segmenter]


class Constraint(Struct, frozen=True):
    """A structured output constraint, whichever request field it came from."""

    kind: Literal["json", "json_object", "regex", "choice", "grammar"]
    value: Any  # By kind: a schema, nothing, a pattern, a list of strings, or Lark or GBNF text.
    field: str  # The request field to name in an error.
    prefix: str = ""  # A Lark expression for what the model must write first, such as a header.

    @property
    def is_fixed_text(self) -> bool:
        """Whether this is a choice of one string, so that the client dictates the output."""
        return self.kind == "choice" and len(self.value) == 1


class StructuredOutputs(ClientInput, kw_only=True):
    """The `structured_outputs` field of a request: one constraint, and how to format JSON."""

    json: str | dict[str, Any] | bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: Any = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None

    def list_constraints(self, prefix: str = "structured_outputs.") -> list[Constraint]:
        """The constraints that are set. `prefix` goes before each field's name in errors."""
        if self.structural_tag is not None:
            raise RequestError(
                "structural_tag is not supported.", "Send a grammar.", param="structural_tag"
            )
        constraints = [
            Constraint("json", self.json, f"{prefix}json"),
            Constraint("regex", self.regex, f"{prefix}regex"),
            Constraint("choice", self.choice, f"{prefix}choice"),
            Constraint("grammar", self.grammar, f"{prefix}grammar"),
            Constraint("json_object", self.json_object or None, f"{prefix}json_object"),
        ]
        # An empty schema or list is still a constraint.
        return [constraint for constraint in constraints if constraint.value is not None]


class KVTransferParams(ClientInput, kw_only=True):
    """The keys of `kv_transfer_params` that Stoker reads. Routers send others too."""

    do_remote_decode: bool | None = None  # This server is to prefill.
    do_remote_prefill: bool | None = None  # Another server has done so.
    remote_host: str | None = None
    remote_port: int | None = None
    stoker_ticket: str | None = None


class SamplingFields(ClientInput, kw_only=True):
    """The sampling fields of a request as the client sent them. None means the model's default."""

    n: int = 1
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logit_bias: dict[str, float] = {}
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] = []
    logprob_token_ids: list[int] = []
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: str | None = None
    priority: int = 0
    structured_outputs: StructuredOutputs | None = None
    thinking_token_budget: int | None = None  # -1: no limit.
    kv_transfer_params: KVTransferParams | None = None

    def get_constraint(self) -> Constraint | None:
        """The request's structured output constraint, if any. More than one is an error."""
        constraints = self._list_constraints()
        if len(constraints) > 1:
            raise RequestError(
                f"{constraints[0].field} and {constraints[1].field} both constrain the answer.",
                "Send one of them.",
                param=constraints[1].field,
            )
        return constraints[0] if constraints else None

    def _list_constraints(self) -> list[Constraint]:
        """Every constraint that was sent. A protocol overrides this to add its own fields."""
        return self.structured_outputs.list_constraints() if self.structured_outputs else []


class SchemaCheck(Struct, frozen=True):
    """A part of a finished choice that must match a JSON schema, or the choice fails."""

    schema: str  # JSON, as the client wrote it.
    text: str
    subject: str  # How the error begins, such as "The answer".
    field: str  # The request field to name in the error.


# Finds what to check in the whole text, reasoning included, of a choice that finished with `stop`.
# It is called off the event loop, and may raise a RequestError.
SchemaCheckFinder = Callable[[str], Iterable[SchemaCheck]]


class GenerationRequest(Struct, kw_only=True):
    """A request that has not been checked or tokenized: the input of the input processor."""

    prompts: list[Prompt]
    sampling_fields: SamplingFields
    add_special_tokens: bool
    logprobs: int | None = None
    constraint: Constraint | None = None  # None: the one in `sampling_fields`, if any.
    allow_zero_max_tokens: bool = False  # For a request that only wants its prompt computed.
    suffix: str | None = None  # The text after the output, for fill-in-the-middle.
    adapter: Adapter | None = None

    # Only a chat turn sets these.
    reasoning: ReasoningConfig | None = None  # How the output begins. None: not with reasoning.
    constrain_after_reasoning: bool = True  # False: the constraint holds from the first token.
    constraint_allows_free_text: bool = False  # It constrains only the tool calls in the text.
    make_segmenter: SegmenterFactory | None = None  # None: `reasoning` says where the answer is.
    parser_token_ids: frozenset[int] = frozenset()  # Special tokens that the parsers must see.
    find_schema_checks: SchemaCheckFinder | None = None  # None: check a JSON answer, if any.

    # The protocol's names for these fields, so that an error names the field that was sent.
    prompt_field: str = "prompt"
    max_tokens_field: str = "max_tokens"
    logprobs_field: str = "logprobs"


class TextOptions(Struct, frozen=True, kw_only=True):
    """How a choice's tokens become text, and which strings stop it."""

    stop_strings: list[str]
    include_stop_str_in_output: bool
    min_tokens: int  # Stop strings are ignored in this many tokens.
    reasoning: ReasoningConfig | None  # Stop strings apply to the answer, after any reasoning.
    make_segmenter: SegmenterFactory | None = None  # Finds the answer in place of `reasoning`.
    skip_special_tokens: bool
    parser_token_ids: frozenset[int]  # Never skipped, because a parser looks for them.
    eos_token_id: int | None  # The usual end of text, which is not reported as a `stop_reason`.


class ProcessedRequest(Struct, frozen=True, kw_only=True):
    """A checked and tokenized request. Choice i is sample i % n of prompt i // n."""

    # These four lists have one item for each prompt.
    prompts: list[list[int]]
    sampling_per_prompt: list[ResolvedSampling]  # Sample j adds j to the seed.
    digests: list[bytes]  # Equal for a request that is sent again, to recognize a poison request.
    mm_items: list[list[MultiModalItem]]

    n: int
    priority: int
    cache_salt: str | None  # Only requests with equal salts share cached prefixes.
    text_options: TextOptions
    constraint_field: str | None  # The request field to name if the constraint fails.
    find_schema_checks: SchemaCheckFinder | None
    adapter: Adapter | None = None
    kv_transfer: KVTransfer | None = None
    # On a prefill server, this gives the reply's `kv_transfer_params`.
    make_kv_transfer_params: Callable[[], dict[str, Any]] | None = None

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.n


class ChoiceDelta(Struct, gc=False):
    """What one more token adds to a choice."""

    index: int
    text: str = ""
    token: int | None = None  # None: the request asked for no new tokens.
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # Only in a choice's first delta.
    finish_reason: Literal["stop", "length", "abort"] | None = None
    stop_reason: str | int | None = None
    weight_versions: list[WeightVersionSpan] | None = None  # Only in a choice's last delta.
