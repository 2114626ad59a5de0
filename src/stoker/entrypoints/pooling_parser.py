"""Turns a program's prompts and `PoolingParams` into requests, with the server's own checks."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from msgspec.structs import replace

from stoker.config import PoolingTask
from stoker.engine.client_input import convert
from stoker.engine.engine_thread import EngineThread
from stoker.engine.input_processor import MAX_REQUEST_TOKENS
from stoker.engine.pooling.processor import PoolingProcessor
from stoker.engine.pooling.request import (
    PoolingRequest,
    ProcessedPoolingRequest,
    ScoreFields,
    ScoreRequest,
)
from stoker.engine.pooling.scoring import find_score_task
from stoker.entrypoints.prompt_parser import (
    PromptParser,
    list_pooling_methods,
    parse_prompt,
    to_builtins,
    tokenization_to_fields,
)
from stoker.errors import RequestError, as_invalid_argument
from stoker.pooling_params import PoolingParams, check_supported

# A call's prompts run in parts. One request for each prompt would cost as much as a short text's
# forward pass, and one for all of them would show no progress and keep nothing after Ctrl-C.
MAX_PART_PROMPTS = 64


class CallOptions(NamedTuple):
    """The arguments of a call that apply to all of its prompts."""

    method: str
    task: PoolingTask | None = None  # None: that of the `PoolingParams`, or else the model's own.
    tokenization_kwargs: Mapping[str, Any] | None = None
    truncate_prompt_tokens: int | None = None
    priority: int = 0


class _ParsedParams(ScoreFields, kw_only=True):
    """`PoolingParams` and a call's options, converted like the fields of a request body."""

    task: PoolingTask | None = None
    add_special_tokens: bool | None = None


class PoolingParser:
    """Processes the arguments of a pooling call. It tokenizes, so keep it off event loops."""

    def __init__(self, engine_thread: EngineThread, prompt_parser: PromptParser) -> None:
        self._engine_thread = engine_thread
        self._prompt_parser = prompt_parser

    def process_prompts(
        self, prompts: Sequence[object], params: object, options: CallOptions
    ) -> list[ProcessedPoolingRequest]:
        """Check and tokenize every prompt. The requests hold the prompts in order."""
        processor = self._get_processor(options.method)
        per_prompt = params if isinstance(params, list | tuple) else None
        with as_invalid_argument():
            if per_prompt is None:
                parsed = _parse_params(params, options)
            elif len(per_prompt) != len(prompts):
                raise RequestError(
                    f"There are {len(prompts)} prompts, but pooling_params has {len(per_prompt)}."
                )
        contents = []
        all_params = []
        for index, prompt in enumerate(prompts):
            with as_invalid_argument(f"Prompt {index}: " if len(prompts) > 1 else ""):
                if per_prompt is not None:
                    parsed = _parse_params(per_prompt[index], options)
                content, cache_salt = _parse_input(prompt)
            contents.append(content)
            all_params.append(replace(parsed, cache_salt=cache_salt) if cache_salt else parsed)

        requests = []
        for start, stop in _split(all_params, _find_part_size(processor)):
            parsed = all_params[start]
            request = PoolingRequest(
                inputs=contents[start:stop],
                task=parsed.task,
                fields=parsed,
                add_special_tokens=parsed.add_special_tokens,
                input_field="prompts",
                first_index=start,
            )
            with as_invalid_argument():
                requests.append(processor.process(request))
        return requests

    def process_pairs(
        self,
        data_1: Sequence[object],
        data_2: Sequence[object],
        params: object,
        options: CallOptions,
        chat_template: str | None,
    ) -> list[ProcessedPoolingRequest]:
        """Check and tokenize documents, with one query for all of them or one for each."""
        processor = self._get_processor(options.method)
        with as_invalid_argument():
            if chat_template is not None:
                processor = self._make_processor_with_template(chat_template)
            parsed = _parse_params(params, options._replace(task=find_score_task(processor.info)))
            if parsed.add_special_tokens is False:
                raise RequestError("score does not support add_special_tokens=False.")
            if len(data_1) not in (1, len(data_2)):
                raise RequestError(
                    f"There are {len(data_1)} queries and {len(data_2)} documents.",
                    "Pass one query, or one for each document.",
                )
            queries = _parse_texts(data_1, "data_1")
            documents = _parse_texts(data_2, "data_2")
            requests = []
            for start, stop in _split([parsed] * len(documents), _find_part_size(processor)):
                request = ScoreRequest(
                    queries=queries[start:stop] if len(queries) > 1 else queries,
                    documents=documents[start:stop],
                    fields=parsed,
                    queries_field="data_1",
                    documents_field="data_2",
                    first_index=start,
                )
                requests.append(processor.process_scores(request))
            return requests

    def _get_processor(self, method: str) -> PoolingProcessor:
        """The engine's processor. Raises if the model cannot serve the method of this name."""
        info = self._engine_thread.input_processor.model_info.pooling
        with as_invalid_argument():
            if info is None:
                raise RequestError(
                    f"This model generates text, so it cannot {method}.",
                    'Call generate or chat, or pass runner="pooling" to pool its hidden states.',
                )
            if method not in (methods := list_pooling_methods(info)):
                raise RequestError(f"This model cannot {method}.", f"Call {' or '.join(methods)}.")
        return self._engine_thread.context.engine.pooling_processor

    def _make_processor_with_template(self, template: str) -> PoolingProcessor:
        context = self._prompt_parser.context_with_template(template, "auto")
        config = replace(context.config, chat=replace(context.config.chat, chat_template=template))
        return PoolingProcessor(
            config, self._engine_thread.input_processor, context.engine.tokenizer, context.renderer
        )


def _parse_params(params: object, options: CallOptions) -> _ParsedParams:
    params = PoolingParams() if params is None else params
    if not isinstance(params, PoolingParams):
        raise RequestError(f"Expected PoolingParams, not {type(params).__name__}.")
    check_supported(params)  # Again, because the program may have changed them.
    if params.task and options.task and params.task != options.task:
        raise RequestError(
            f"This call runs the task {options.task}, but its PoolingParams have {params.task}."
        )
    use_activation = params.normalize if params.use_activation is None else params.use_activation
    fields = {
        "task": options.task or params.task,
        "use_activation": use_activation,
        "dimensions": params.dimensions,
        "prompt_name": params.prompt_name,
        "truncate_prompt_tokens": params.truncate_prompt_tokens,
        "priority": options.priority,
    }
    if options.truncate_prompt_tokens is not None:
        fields["truncate_prompt_tokens"] = options.truncate_prompt_tokens
    fields |= tokenization_to_fields(options.tokenization_kwargs or {})
    return convert(to_builtins(fields, "pooling_params"), _ParsedParams)


def _parse_input(prompt: object) -> tuple[str | list[int], str | None]:
    """A prompt's text or token ids, and its cache salt."""
    if isinstance(prompt, Mapping) and prompt.get("multi_modal_data"):
        raise RequestError("A pooling model takes no multi_modal_data.")
    _, content, cache_salt = parse_prompt(prompt)
    assert isinstance(content, str | list)
    return content, cache_salt


def _parse_texts(prompts: Iterable[object], name: str) -> list[str]:
    texts = []
    for index, prompt in enumerate(prompts):
        is_text = isinstance(prompt, str) or (
            isinstance(prompt, Mapping) and prompt.keys() == {"prompt"}
        )
        if not is_text:
            raise RequestError(f"score takes texts, and {name}[{index}] is not one.")
        texts.append(str(_parse_input(prompt)[0]))
    return texts


def _find_part_size(processor: PoolingProcessor) -> int:
    """How many prompts stay within a request's limit on tokens, even with a query for each."""
    num_fitting = MAX_REQUEST_TOKENS // (2 * processor.model_info.max_model_len)
    return max(1, min(MAX_PART_PROMPTS, num_fitting))


def _split(all_params: Sequence[_ParsedParams], max_size: int) -> list[tuple[int, int]]:
    """The start and stop of each part: a run of at most `max_size` prompts with equal params."""
    parts = []
    start = 0
    for _, run in groupby(all_params):
        stop = start + len(list(run))
        parts += [(first, min(first + max_size, stop)) for first in range(start, stop, max_size)]
        start = stop
    return parts
