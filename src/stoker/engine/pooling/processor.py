"""Checks and tokenizes a pooling request. Nothing that passes here can harm a worker."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence, Sized
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from stoker import checks
from stoker.config import Config, PoolingTask
from stoker.engine.chat.renderer import ChatRenderer, Conversation
from stoker.engine.input_processor import MAX_REQUEST_TOKENS, InputProcessor, raise_over_limit
from stoker.engine.pooling.request import (
    PoolingFields,
    PoolingRequest,
    ProcessedPoolingRequest,
    ScoreRequest,
)
from stoker.engine.pooling.scoring import find_score_task
from stoker.engine.pooling.tokenizing import InputName, InputTokenizer, LengthLimit, fit_token_ids
from stoker.engine.truncation import Affixes, affixes_to_keep
from stoker.errors import RequestError
from stoker.ipc.engine_messages import ResolvedPooling
from stoker.text.score_template import ScoreTemplate, is_score_template
from stoker.text.tokenizer import Tokenizer

MAX_INPUTS = 2048  # OpenAI's limit, up to which its clients fill a request.
MAX_REPEATED_CHARACTERS = 2_000_000  # What a template is given again for each input, in all.

_EMBEDDING_TASKS = ("embed", "token_embed")


class _Sequence(NamedTuple):
    """One input's token ids, and what to make of them."""

    name: InputName
    token_ids: list[int]
    pooling: ResolvedPooling


def check_repeated(field: str, num_inputs: int, *shared: object) -> None:
    """Limit the work of a template that is given the same values for each input."""
    num_characters = (num_inputs - 1) * len(repr(shared))
    if num_characters > MAX_REPEATED_CHARACTERS:
        noun = "characters of repeated template input"
        raise_over_limit(field, num_characters, noun, MAX_REPEATED_CHARACTERS)


class PoolingProcessor:
    """Turns requests for embeddings, classes and scores into `ProcessedPoolingRequest`s.

    Each limit is checked before any work that grows with the value. Any thread may call it.
    """

    def __init__(
        self,
        config: Config,
        input_processor: InputProcessor,
        tokenizer: Tokenizer | None,
        renderer: ChatRenderer,
    ) -> None:
        self.model_info = input_processor.model_info
        assert self.model_info.pooling
        self.info = self.model_info.pooling
        self.max_inputs = max(MAX_INPUTS, config.limits.max_completion_prompts)
        self._chat_config = config.chat
        self._input_processor = input_processor
        self._renderer = renderer
        if tokenizer and self.info.do_lower_case:
            tokenizer.enable_lowercasing()
        self._tokenizer = InputTokenizer(tokenizer) if tokenizer else None

    def process(self, request: PoolingRequest) -> ProcessedPoolingRequest:
        """Check and tokenize inputs to embed or classify, and fill in the model's defaults."""
        self.check_count(request.input_field, request.inputs)
        pooling = self._resolve_pooling(request.task or self.info.tasks[0], request.fields)
        sequences = self._tokenize_inputs(request, pooling)
        return self._collect(sequences, request.fields)

    def process_scores(self, request: ScoreRequest) -> ProcessedPoolingRequest:
        """Check and tokenize queries and documents. Give the outputs to `compute_scores`."""
        task = find_score_task(self.info)
        if task is None:
            raise RequestError(
                "This model cannot score: that takes an embedding model, or a classifier with one "
                f"label. Its tasks are {', '.join(self.info.tasks)}."
            )
        self._check_pairs(request)
        pooling = self._resolve_pooling(task, request.fields)
        request = self._cut_texts(request)
        if task == "embed":
            sequences = self._tokenize_apart(request, pooling)
            return self._collect(sequences, request.fields, num_queries=len(request.queries))
        if template := self._find_score_template(request):
            sequences = self._tokenize_templated(request, pooling, template)
        else:
            sequences = self._tokenize_pairs(request, pooling)
        return self._collect(sequences, request.fields)

    def check_count(self, field: str, inputs: Sized) -> None:
        """Refuse a list of inputs that is empty or too long."""
        if not len(inputs):
            raise RequestError(f"{field} is empty.", param=field)
        if len(inputs) > self.max_inputs:
            raise RequestError(
                f"{field} has {len(inputs):,} inputs, and the limit is {self.max_inputs:,}.",
                f"Send {InputName(field, self.max_inputs)} and those after it in another request.",
                param=field,
            )

    def _check_pairs(self, request: ScoreRequest) -> None:
        self.check_count(request.queries_field, request.queries)
        self.check_count(request.documents_field, request.documents)
        if len(request.queries) not in (1, len(request.documents)):
            raise RequestError(
                f"{request.queries_field} has {len(request.queries):,} texts, and "
                f"{request.documents_field} has {len(request.documents):,}.",
                "Send one query, or one for each document.",
                param=request.queries_field,
            )

    def _resolve_pooling(self, task: PoolingTask, fields: PoolingFields) -> ResolvedPooling:
        info = self.info
        if task not in info.tasks:
            raise RequestError(
                f"This model does not have the task {checks.short_repr(task)}.",
                f"Its tasks are {', '.join(info.tasks)}.",
                param="task",
            )
        return ResolvedPooling(
            task=task,
            use_activation=(
                info.use_activation if fields.use_activation is None else fields.use_activation
            ),
            dimensions=self._resolve_dimensions(task, fields.dimensions),
        )

    def _resolve_dimensions(self, task: PoolingTask, dimensions: int | None) -> int | None:
        info = self.info
        if dimensions is None:
            return info.dimensions if task in _EMBEDDING_TASKS else None
        if task not in _EMBEDDING_TASKS:
            raise RequestError(f"dimensions does not apply to the task {task}.", param="dimensions")
        checks.require_range("dimensions", dimensions, 1, info.output_size)
        if dimensions == info.output_size and task == info.tasks[0]:
            return None  # Some clients always send the size that their index expects.
        if dimensions == info.dimensions:
            return dimensions
        if info.matryoshka_dimensions is None:
            raise RequestError(
                f"dimensions must be {info.dimensions or info.output_size}, since this model was "
                "not declared to have Matryoshka embeddings, which can be cut.",
                "If it has them, start the server with --hf-overrides '{\"is_matryoshka\": true}'.",
                param="dimensions",
            )
        if info.matryoshka_dimensions and dimensions not in info.matryoshka_dimensions:
            allowed = ", ".join(map(str, info.matryoshka_dimensions))
            raise RequestError(
                f"dimensions must be one of {allowed}, not {dimensions}.", param="dimensions"
            )
        return dimensions

    def _resolve_limit(self, fields: PoolingFields) -> LengthLimit:
        max_model_len = self.model_info.max_model_len
        truncate_to = fields.truncate_prompt_tokens
        if truncate_to is None:
            return LengthLimit(max_model_len, None)
        if truncate_to == -1:
            return LengthLimit(max_model_len, fields.truncation_side)
        checks.require_range("truncate_prompt_tokens", truncate_to, 1, max_model_len)
        return LengthLimit(truncate_to, fields.truncation_side)

    def _resolve_prompt(self, name: str | None) -> str:
        """The text that sentence-transformers would put before each input."""
        prompts = self.info.prompts
        if name is None:
            return prompts.get(self.info.default_prompt_name or "", "")
        if name and name not in prompts:
            raise RequestError(
                f"This model has no prompt named {checks.short_repr(name)}.",
                f"It has {', '.join(prompts)}." if prompts else "It has none: leave it out.",
                param="prompt_name",
            )
        return prompts.get(name, "")

    def _require_tokenizer(self, field: str) -> InputTokenizer:
        return checks.require_tokenizer(field, self._tokenizer)

    def _tokenize_inputs(
        self, request: PoolingRequest, pooling: ResolvedPooling
    ) -> Iterator[_Sequence]:
        field = request.input_field
        limit = self._resolve_limit(request.fields)
        prompt = self._resolve_prompt(request.fields.prompt_name)
        add_special = request.add_special_tokens is not False
        num_excluded = 0
        if prompt and not self.info.include_prompt and self._tokenizer:
            num_excluded = self._tokenizer.count_prompt_tokens(prompt, add_special)
        for index, each in enumerate(request.inputs, request.first_index):
            name = InputName(field, index)
            if isinstance(each, str):
                tokenizer = self._require_tokenizer(field)
                ids = tokenizer.encode_text(prompt + each, name, limit, add_special)
                if num_excluded:  # One token at least is left to pool.
                    count = min(num_excluded, len(ids) - 1)
                    yield _Sequence(name, ids, replace(pooling, num_excluded_tokens=count))
                    continue
            elif request.fields.prompt_name:
                raise RequestError(
                    f"prompt_name applies only to a text, and {name} is not one.",
                    param="prompt_name",
                )
            elif isinstance(each, Conversation):
                ids = self._tokenize_conversation(each, name, limit, request.add_special_tokens)
            else:
                ids = fit_token_ids(each, name, limit, self.model_info.input_vocab_size)
            yield _Sequence(name, ids, pooling)

    def _tokenize_conversation(
        self,
        conversation: Conversation,
        name: InputName,
        limit: LengthLimit,
        add_special_tokens: bool | None,
    ) -> list[int]:
        tokenizer = self._require_tokenizer(name.field)
        text = self._renderer.render(conversation)
        add_special = bool(add_special_tokens)
        find_affixes = partial(affixes_to_keep, tokenizer.tokenizer, text, add_special)
        return tokenizer.encode_rendered(text, name, limit, add_special, find_affixes)

    def _cut_texts(self, request: ScoreRequest) -> ScoreRequest:
        """Apply `max_tokens_per_query` and `max_tokens_per_doc`."""
        tokenizer = self._require_tokenizer(request.documents_field)

        def cut_each(texts: Sequence[str], field: str, num_tokens: int) -> Sequence[str]:
            checks.require_range(field, num_tokens, 0)
            if not 0 < num_tokens <= self.model_info.max_model_len:
                return texts
            return [tokenizer.cut_text(text, num_tokens) for text in texts]

        fields = request.fields
        return replace(
            request,
            queries=cut_each(request.queries, "max_tokens_per_query", fields.max_tokens_per_query),
            documents=cut_each(request.documents, "max_tokens_per_doc", fields.max_tokens_per_doc),
        )

    def _tokenize_apart(
        self, request: ScoreRequest, pooling: ResolvedPooling
    ) -> Iterator[_Sequence]:
        """The queries and then the documents, for an embedding model."""
        queries = PoolingRequest(
            inputs=request.queries,
            fields=request.fields,
            input_field=request.queries_field,
            first_index=request.first_index if len(request.queries) > 1 else 0,
        )
        documents = PoolingRequest(
            inputs=request.documents,
            fields=replace(request.fields, prompt_name=None),
            input_field=request.documents_field,
            first_index=request.first_index,
        )
        yield from self._tokenize_inputs(queries, pooling)
        yield from self._tokenize_inputs(documents, pooling)

    def _tokenize_pairs(
        self, request: ScoreRequest, pooling: ResolvedPooling
    ) -> Iterator[_Sequence]:
        """Each document after its query, with the tokenizer's separators and token types."""
        tokenizer = self._require_tokenizer(request.documents_field)
        limit = self._resolve_limit(request.fields)
        prompt = self._resolve_prompt(request.fields.prompt_name)
        query_ids: list[int] = []
        for offset, document in enumerate(request.documents):
            index = request.first_index + offset
            if offset < len(request.queries):
                name = InputName(request.queries_field, index if len(request.queries) > 1 else None)
                query_ids = tokenizer.encode_query(prompt + request.queries[offset], name, limit)
            name = InputName(request.documents_field, index)
            ids, second_start = tokenizer.encode_pair(query_ids, document, name, limit)
            if self.info.num_token_types == 1:
                second_start = None
            yield _Sequence(name, ids, replace(pooling, second_segment_start=second_start))

    def _find_score_template(self, request: ScoreRequest) -> ScoreTemplate | None:
        """The operator's template, or the checkpoint's if that is written for scoring."""
        fields = request.fields
        template = self._renderer.template
        if not (template and (self._chat_config.chat_template or is_score_template(template))):
            if fields.instruction:
                raise RequestError(
                    "instruction needs a score template, and this server has none.",
                    "Leave it out, or start the server with --chat-template.",
                    param="instruction",
                )
            return None
        variables = dict(self._chat_config.default_chat_template_kwargs)
        if instruction := fields.instruction or self._resolve_prompt(fields.prompt_name):
            variables["instruction"] = instruction
        variables |= fields.chat_template_kwargs
        shared_query = request.queries[0] if len(request.queries) == 1 else ""
        check_repeated(request.documents_field, len(request.documents), shared_query, variables)
        return ScoreTemplate(template, variables)

    def _tokenize_templated(
        self, request: ScoreRequest, pooling: ResolvedPooling, template: ScoreTemplate
    ) -> Iterator[_Sequence]:
        """Each pair as the template writes it. A cut keeps its end, where the model answers."""
        tokenizer = self._require_tokenizer(request.documents_field)
        limit = self._resolve_limit(request.fields)

        def find_affixes() -> Affixes:
            encode = partial(tokenizer.tokenizer.encode, special=False)
            return Affixes(
                [*tokenizer.affixes.prefix, *encode(template.prefix)],
                [*encode(template.suffix), *tokenizer.affixes.suffix],
            )

        for offset, document in enumerate(request.documents):
            name = InputName(request.documents_field, request.first_index + offset)
            text = template.render(request.queries[offset % len(request.queries)], document)
            ids = tokenizer.encode_rendered(text, name, limit, True, find_affixes)
            yield _Sequence(name, ids, pooling)

    def _collect(
        self, sequences: Iterable[_Sequence], fields: PoolingFields, num_queries: int = 0
    ) -> ProcessedPoolingRequest:
        """Tokenize the sequences one by one, within the limit on a request's total tokens."""
        checks.require_range("priority", fields.priority, *checks.INT64_RANGE)
        cache_salt = self._input_processor.resolve_cache_salt(fields.cache_salt)
        max_tokens = max(MAX_REQUEST_TOKENS, self.model_info.max_model_len)
        vocab_size = self.model_info.input_vocab_size
        # A tokenizer may have added tokens for which the model has no embedding.
        checks_ids = self._tokenizer and self._tokenizer.tokenizer.vocab_size > vocab_size
        prompts, pooling_per_prompt, digests = [], [], []
        num_tokens = 0
        for name, ids, pooling in sequences:
            if not ids:
                raise RequestError(f"{name} has no tokens.", param=name.field)
            if checks_ids:
                checks.require_token_ids(str(name), ids, vocab_size)
            num_tokens += len(ids)
            if num_tokens > max_tokens:
                raise_over_limit(name.field, num_tokens, f"tokens up to {name}", max_tokens)
            prompts.append(ids)
            pooling_per_prompt.append(pooling)
            digests.append(
                hashlib.sha256(msgspec.msgpack.encode((pooling, cache_salt, ids))).digest()
            )
        return ProcessedPoolingRequest(
            prompts=prompts,
            pooling_per_prompt=pooling_per_prompt,
            digests=digests,
            priority=fields.priority,
            cache_salt=cache_salt,
            num_queries=num_queries,
        )
