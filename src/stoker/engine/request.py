"""The one request and the one event that every protocol translates to and from."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from msgspec import Struct

from stoker.errors import RequestError
from stoker.media.prompt import Illustrated
from stoker.messages import Logprobs, Picture, Sampling
from stoker.messages import Thinking as Thinking

Prompt = str | list[int] | Illustrated


class ClientInput(Struct):
    """The base of every type that a client's JSON may become. Nothing in one is trusted."""


class Constraint(Struct, frozen=True):
    """What the answer must look like."""

    kind: Literal["json", "json_object", "regex", "choice", "grammar"]
    value: Any  # A schema, nothing, a pattern, a list of strings, or Lark or GBNF text.
    field: str  # To name in an error.

    @property
    def is_fixed_text(self) -> bool:
        """A single choice: the client dictates the output, and the model selects nothing."""
        return self.kind == "choice" and len(self.value) == 1


class StructuredOutputs(ClientInput, kw_only=True):
    """One constraint, under vLLM's names, and how JSON is laid out."""

    json: str | dict[str, Any] | bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: Any = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None

    def constraints(self, prefix: str = "structured_outputs.") -> list[Constraint]:
        if self.structural_tag is not None:
            raise RequestError(
                "structural_tag is not supported.", "Send a grammar.", param="structural_tag"
            )
        given = [
            Constraint("json", self.json, f"{prefix}json"),
            Constraint("regex", self.regex, f"{prefix}regex"),
            Constraint("choice", self.choice, f"{prefix}choice"),
            Constraint("grammar", self.grammar, f"{prefix}grammar"),
            Constraint("json_object", self.json_object or None, f"{prefix}json_object"),
        ]
        # Even an empty schema or list constrains.
        return [constraint for constraint in given if constraint.value is not None]


class Options(ClientInput, kw_only=True):
    """What a client may ask, under vLLM's names and not yet checked. None takes the default."""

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

    def constraint(self) -> Constraint | None:
        given = self._constraints()
        if len(given) > 1:
            raise RequestError(
                f"{given[0].field} and {given[1].field} both constrain the answer.",
                "Send one of them.",
                param=given[1].field,
            )
        return given[0] if given else None

    def _constraints(self) -> list[Constraint]:
        return self.structured_outputs.constraints() if self.structured_outputs else []


class Request(Struct, kw_only=True):
    prompts: list[Prompt]
    options: Options
    add_special_tokens: bool
    logprobs: int | None = None
    constraint: Constraint | None = None
    thinking: Thinking | None = None
    may_only_score: bool = False  # Whether zero new tokens is a sensible thing to ask.
    # The protocol's own words for these, so that an error names the field that was sent.
    prompt_field: str = "prompt"
    max_tokens_field: str = "max_tokens"
    logprobs_field: str = "logprobs"


class Validation(Struct, frozen=True):
    """Part of a finished choice, which must be valid for the choice to end as a success."""

    schema: str  # JSON, as the client wrote it.
    text: str
    subject: str  # To begin an error with, such as "The answer".
    field: str


class Job(Struct, kw_only=True):
    """A request that was admitted. Choice i is sample i % n of prompt i // n."""

    prompts: list[list[int]]
    samplings: list[Sampling]  # One for each prompt; sample j adds j to the seed.
    digests: list[bytes]  # Likewise. Equal for a request that is sent again.
    pictures: list[list[Picture]]  # Likewise.
    options: Options
    salt: str | None  # Only jobs with equal salts share cached prefixes.
    stops: list[str]
    quiet_stop_id: int | None  # The ordinary end of text, which is not given as a reason.
    tag_ids: frozenset[int] = frozenset()  # Special tokens that a parser reads, so never skipped.
    thinking: Thinking | None = None  # How the output begins. Stop strings wait for the answer.
    stops_apply: bool = True  # Not where they would cut the match that a constraint promises.
    constraint_field: str | None = None
    # From the whole text of a choice that ended with `stop`, with its reasoning. It is called off
    # the event loop, and may raise a RequestError. None: the answer, if a schema constrains it.
    validations: Callable[[str], Iterable[Validation]] | None = None


class Delta(Struct, gc=False):
    """What one more token adds to a choice."""

    index: int
    text: str = ""
    token: int | None = None  # None: only the prompt was scored.
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # With a choice's first delta.
    finish_reason: Literal["stop", "length"] | None = None
    stop_reason: str | int | None = None
