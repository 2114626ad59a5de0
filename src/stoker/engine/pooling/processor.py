"""Checks and tokenizes a pooling request. Nothing that passes here can harm a worker."""

import hashlib
from collections.abc import Iterable, Sized

import msgspec

from stoker import checks
from stoker.config import Config
from stoker.engine.chat.renderer import ChatRenderer
from stoker.engine.input_processor import MAX_REQUEST_TOKENS, InputProcessor, raise_over_limit
from stoker.engine.pooling.options import resolve_pooling
from stoker.engine.pooling.prompts import PoolingPrompt, PromptBuilder
from stoker.engine.pooling.request import (
    PoolingFields,
    PoolingRequest,
    ProcessedPoolingRequest,
    ScoreRequest,
)
from stoker.engine.pooling.scoring import find_score_task
from stoker.engine.pooling.tokenizing import InputName, InputTokenizer
from stoker.errors import RequestError
from stoker.text.tokenizer import Tokenizer

MAX_INPUTS = 2048  # OpenAI's limit, up to which its clients fill a request.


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
        self.model_info = model_info = input_processor.model_info
        assert model_info.pooling
        self.info = model_info.pooling
        self.max_inputs = max(MAX_INPUTS, config.limits.max_completion_prompts)
        self._input_processor = input_processor
        # A tokenizer may have added tokens for which the model has no embedding.
        self._checks_ids = bool(tokenizer and tokenizer.vocab_size > model_info.input_vocab_size)
        if tokenizer and self.info.do_lower_case:
            tokenizer.enable_lowercasing()
        input_tokenizer = InputTokenizer(tokenizer) if tokenizer else None
        self._builder = PromptBuilder(config.chat, model_info, input_tokenizer, renderer)

    def process(self, request: PoolingRequest) -> ProcessedPoolingRequest:
        """Check and tokenize inputs to embed or classify, and fill in the model's defaults."""
        self._check_count(request.input_field, request.inputs)
        pooling = resolve_pooling(self.info, request.task or self.info.tasks[0], request.fields)
        return self._collect(self._builder.build(request, pooling), request.fields)

    def process_scores(self, request: ScoreRequest) -> ProcessedPoolingRequest:
        """Check and tokenize queries and documents. Give the outputs to `compute_scores`."""
        task = find_score_task(self.info)
        if task is None:
            raise RequestError(
                "This model cannot score: that takes an embedding model, or a classifier with one "
                f"label. Its tasks are {', '.join(self.info.tasks)}."
            )
        self._check_pairs(request)
        pooling = resolve_pooling(self.info, task, request.fields)
        if task == "classify":
            return self._collect(self._builder.build_pairs(request, pooling), request.fields)
        prompts = self._builder.build_apart(request, pooling)
        return self._collect(prompts, request.fields, num_queries=len(request.queries))

    def _check_count(self, field: str, inputs: Sized) -> None:
        if not len(inputs):
            raise RequestError(f"{field} is empty.", param=field)
        if len(inputs) > self.max_inputs:
            raise RequestError(
                f"{field} has {len(inputs):,} inputs, and the limit is {self.max_inputs:,}.",
                f"Send {InputName(field, self.max_inputs)} and those after it in another request.",
                param=field,
            )

    def _check_pairs(self, request: ScoreRequest) -> None:
        self._check_count(request.queries_field, request.queries)
        self._check_count(request.documents_field, request.documents)
        if len(request.queries) not in (1, len(request.documents)):
            raise RequestError(
                f"{request.queries_field} has {len(request.queries):,} texts, and "
                f"{request.documents_field} has {len(request.documents):,}.",
                "Send one query, or one for each document.",
                param=request.queries_field,
            )

    def _collect(
        self, prompts: Iterable[PoolingPrompt], fields: PoolingFields, num_queries: int = 0
    ) -> ProcessedPoolingRequest:
        """Take the prompts one by one, within the limit on a request's total tokens."""
        checks.require_range("priority", fields.priority, *checks.INT64_RANGE)
        request = ProcessedPoolingRequest(
            prompts=[],
            pooling_per_prompt=[],
            digests=[],
            priority=fields.priority,
            cache_salt=self._input_processor.resolve_cache_salt(fields.cache_salt),
            num_queries=num_queries,
        )
        max_tokens = max(MAX_REQUEST_TOKENS, self.model_info.max_model_len)
        num_tokens = 0
        for name, ids, pooling in prompts:
            if not ids:
                raise RequestError(f"{name} has no tokens.", param=name.field)
            if self._checks_ids:
                checks.require_token_ids(str(name), ids, self.model_info.input_vocab_size)
            num_tokens += len(ids)
            if num_tokens > max_tokens:
                raise_over_limit(name.field, num_tokens, f"tokens up to {name}", max_tokens)
            content = msgspec.msgpack.encode((pooling, request.cache_salt, ids))
            request.prompts.append(ids)
            request.pooling_per_prompt.append(pooling)
            request.digests.append(hashlib.sha256(content).digest())
        return request
