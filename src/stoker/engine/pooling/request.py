"""The requests of a pooling model, which the HTTP routes and the Python API translate to."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, field

from stoker.config import PoolingTask
from stoker.engine.chat.renderer import Conversation
from stoker.engine.client_input import ClientInput
from stoker.ipc.engine_messages import ResolvedPooling

PoolingInput = str | list[int] | Conversation


class PoolingFields(ClientInput, kw_only=True):
    """The options of a pooling request as the client sent them. None means the model's default."""

    use_activation: bool | None = None
    dimensions: int | None = None
    prompt_name: str | None = None  # One of sentence-transformers' prompts, or "" for none.
    truncate_prompt_tokens: int | None = None  # -1: to the model's limit.
    truncation_side: Literal["left", "right"] = "right"
    cache_salt: str | None = None
    priority: int = 0


class ScoreFields(PoolingFields, kw_only=True):
    """The options of a request for scores. `prompt_name` applies to the queries."""

    max_tokens_per_query: int = 0  # 0: no limit.
    max_tokens_per_doc: int = 0
    instruction: str | None = None  # The score template's variable of that name.
    chat_template_kwargs: dict[str, Any] = {}


class PoolingRequest(Struct, kw_only=True):
    """Inputs to embed or classify, not yet checked or tokenized."""

    inputs: Sequence[PoolingInput]
    task: PoolingTask | None = None  # None: the one that the model was trained for.
    fields: PoolingFields = field(default_factory=PoolingFields)
    add_special_tokens: bool | None = None  # None: for a text, and not for a conversation.
    # An error calls the inputs by this name, and counts them from this index.
    input_field: str = "input"
    first_index: int = 0


class ScoreRequest(Struct, kw_only=True):
    """Documents to score against one query, or each against its own."""

    queries: Sequence[str]
    documents: Sequence[str]
    fields: ScoreFields = field(default_factory=ScoreFields)
    # An error calls the texts by these names, and counts them from this index.
    queries_field: str = "queries"
    documents_field: str = "documents"
    first_index: int = 0


class ProcessedPoolingRequest(Struct, frozen=True, kw_only=True):
    """A checked and tokenized request. Each prompt becomes one sequence."""

    # These three lists have one item for each prompt.
    prompts: list[list[int]]
    pooling_per_prompt: list[ResolvedPooling]
    digests: list[bytes]  # Equal for an input that is sent again, to recognize a poison request.

    priority: int
    cache_salt: str | None
    # When an embedding model scores, this many prompts are the queries, and the documents follow.
    num_queries: int = 0

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self.prompts))
