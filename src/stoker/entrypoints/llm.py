"""`LLM`: offline inference on a list of prompts or conversations."""

import itertools
import os
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from numbers import Integral
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from stoker.config import Config, PoolingTask
from stoker.engine.arg_utils import EngineArgs
from stoker.engine.pooling.job import PoolingJob
from stoker.engine.pooling.request import ProcessedPoolingRequest
from stoker.entrypoints.llm_engine import LLMEngine
from stoker.entrypoints.lora import LoraRequests, ResolvedLora, refuse_lora
from stoker.entrypoints.output_collector import RequestOutputCollector
from stoker.entrypoints.pooling_outputs import (
    build_classifications,
    build_embeddings,
    build_scores,
    build_tensors,
)
from stoker.entrypoints.pooling_parser import CallOptions
from stoker.entrypoints.pooling_runner import run_requests
from stoker.entrypoints.prompt_parser import ParsedParams
from stoker.entrypoints.training_methods import TrainingMethods
from stoker.errors import ExplainsMissingAttributes, InvalidArgument, as_invalid_argument
from stoker.inputs import PromptType, TextPrompt
from stoker.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from stoker.pooling_params import PoolingParams
from stoker.progress import UseTqdm, prompt_progress
from stoker.sampling_params import RequestOutputKind, SamplingParams
from stoker.v1.metrics.reader import Metric

Params = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int] | None
Message = Mapping[str, Any]
Text = str | TextPrompt
PooledT = TypeVar("PooledT", bound=PoolingRequestOutput[Any])
BuildOutputs = Callable[[PoolingJob, Iterator[str]], list[PooledT]]
Process = Callable[[str, object, ParsedParams, object, ResolvedLora | None], RequestOutputCollector]


class LLM(TrainingMethods, ExplainsMissingAttributes):
    """Runs a model in child processes. The keywords are the flags of `stoker serve`."""

    def __init__(self, model: str | os.PathLike[str] | Config, **keywords: Any) -> None:
        if keywords.get("disable_log_stats") is None:
            keywords["disable_log_stats"] = True  # The progress bar shows the throughput.
        self.llm_engine = LLMEngine(model, **keywords)
        self.model_config = self.llm_engine.model_config
        self.supported_tasks = self.llm_engine._supported_tasks
        self._engine_thread = self.llm_engine._engine_thread
        self._prompt_parser = self.llm_engine._prompt_parser
        self._pooling_parser = self.llm_engine._pooling_parser
        self._training = self.llm_engine._training
        self._request_ids = map(str, itertools.count())
        self._enqueued: list[RequestOutputCollector] = []
        self._enqueued_lock = threading.Lock()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**engine_args.keywords())

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType] | None = None,
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoraRequests = None,
        priority: Priority = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
    ) -> list[RequestOutput]:
        """Return one output for each prompt, in order. All are checked before any runs.

        If Ctrl-C or an error ends the call, the exception's `outputs` has the finished ones, with
        None in place of the rest.
        """
        batch = _list_prompts(prompts if prompt_token_ids is None else prompt_token_ids)
        process = self._prompt_parser.process_prompt
        with _outputs_on_exception(len(batch)) as outputs:
            collectors = self._process_all(
                process, batch, sampling_params, priority, lora_request, tokenization_kwargs
            )
            return self._run_all(collectors, outputs, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        lora_request: LoraRequests = None,
        priority: Priority = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them.

        Tool calls and reasoning are not parsed: they stay in the text.
        """
        batch = _list_conversations(messages)
        process = self._make_chat_processor(
            chat_template,
            chat_template_content_format,
            add_generation_prompt,
            continue_final_message,
            tools,
            chat_template_kwargs,
            mm_processor_kwargs,
        )
        with _outputs_on_exception(len(batch)) as outputs:
            collectors = self._process_all(
                process, batch, sampling_params, priority, lora_request, tokenization_kwargs
            )
            return self._run_all(collectors, outputs, use_tqdm)

    def enqueue(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: Params = None,
        lora_request: LoraRequests = None,
        priority: Priority = None,
        use_tqdm: UseTqdm = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Check the prompts, keep them for `wait_for_completion`, and return their request ids.

        If one is refused, none is kept. No progress is shown, whatever `use_tqdm` is.
        """
        batch = _list_prompts(prompts)
        process = self._prompt_parser.process_prompt
        return self._enqueue_all(
            self._process_all(
                process, batch, sampling_params, priority, lora_request, tokenization_kwargs
            )
        )

    def enqueue_chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        lora_request: LoraRequests = None,
        priority: Priority = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **chat_options: Any,
    ) -> list[str]:
        """Like `enqueue`, with the conversations and the keywords of `chat`."""
        batch = _list_conversations(messages)
        process = self._make_chat_processor(**chat_options)
        return self._enqueue_all(
            self._process_all(
                process, batch, sampling_params, priority, lora_request, tokenization_kwargs
            )
        )

    def wait_for_completion(
        self, output_type: type | tuple[type, ...] | None = None, *, use_tqdm: UseTqdm = True
    ) -> list[RequestOutput]:
        """Run all that is enqueued, and return the outputs in that order.

        Errors and Ctrl-C work as in `generate`, and leave the queue empty.
        """
        if output_type and not issubclass(RequestOutput, output_type):
            raise InvalidArgument("output_type must be RequestOutput, since `enqueue` generates.")
        self._training.prepare_to_generate()  # While an error still leaves the queue as it is.
        with self._enqueued_lock:
            collectors, self._enqueued = self._enqueued, []
        with _outputs_on_exception(len(collectors)) as outputs:
            return self._run_all(collectors, outputs, use_tqdm)

    def embed(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        use_tqdm: UseTqdm = True,
        truncate_prompt_tokens: int | None = None,
        lora_request: object = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Return each prompt's embedding, in order. Errors and Ctrl-C work as in `generate`."""
        refuse_lora(lora_request)
        options = CallOptions("embed", "embed", tokenization_kwargs, truncate_prompt_tokens)
        return self._pool_prompts(prompts, pooling_params, options, build_embeddings, use_tqdm)

    def classify(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        use_tqdm: UseTqdm = True,
        truncate_prompt_tokens: int | None = None,
        lora_request: object = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Like `embed`, for the probability of each label."""
        refuse_lora(lora_request)
        options = CallOptions("classify", "classify", tokenization_kwargs, truncate_prompt_tokens)
        return self._pool_prompts(prompts, pooling_params, options, build_classifications, use_tqdm)

    def encode(
        self,
        prompts: PromptType | Iterable[PromptType],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        use_tqdm: UseTqdm = True,
        pooling_task: PoolingTask | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: object = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Like `embed`, for a tensor of any task, by default the one the model was trained for."""
        refuse_lora(lora_request)
        options = CallOptions("encode", pooling_task, tokenization_kwargs, truncate_prompt_tokens)
        return self._pool_prompts(prompts, pooling_params, options, build_tensors, use_tqdm)

    def score(
        self,
        data_1: Text | Iterable[Text],
        data_2: Text | Iterable[Text],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: UseTqdm = True,
        chat_template: str | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: object = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score each document of `data_2` against the one query of `data_1`, or against its own.

        A cross-encoder reads each pair. With an embedding model, a score is a cosine.
        """
        refuse_lora(lora_request)
        options = CallOptions("score", None, tokenization_kwargs, truncate_prompt_tokens)
        queries = _list_prompts(data_1)
        documents = _list_prompts(data_2)
        with _outputs_on_exception(len(documents)) as outputs:
            requests = self._pooling_parser.process_pairs(
                queries, documents, pooling_params, options, chat_template
            )
            return self._run_pooling(requests, build_scores, outputs, use_tqdm)

    def get_tokenizer(self) -> Any:
        return self.llm_engine.get_tokenizer()

    def get_metrics(self) -> list[Metric]:
        return self.llm_engine.get_metrics()

    def get_default_sampling_params(self) -> SamplingParams:
        """The `SamplingParams` that the model's generation config recommends."""
        return self._prompt_parser.get_default_params()

    def shutdown(self) -> None:
        """Stop the engine's processes. So does dropping the last reference, and exiting."""
        self.llm_engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _make_chat_processor(
        self,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> Process:
        """A function that checks, renders and tokenizes one conversation with these options."""
        with as_invalid_argument():
            context = self._prompt_parser.context_with_template(
                chat_template, chat_template_content_format
            )
        shared_fields = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }

        def process(
            request_id: str,
            conversation: object,
            params: ParsedParams,
            priority: object,
            lora: ResolvedLora | None,
        ) -> RequestOutputCollector:
            fields = shared_fields | {"messages": conversation}
            return self._prompt_parser.process_chat(
                request_id, fields, params, priority, lora, context
            )

        return process

    def _enqueue_all(self, collectors: list[RequestOutputCollector]) -> list[str]:
        with self._enqueued_lock:
            self._enqueued += collectors
        return [collector.request_id for collector in collectors]

    def _process_all(
        self,
        process: Process,
        prompts: list[object],
        params: Params,
        priorities: Priority,
        lora_request: LoraRequests,
        tokenization_kwargs: Mapping[str, Any] | None,
    ) -> list[RequestOutputCollector]:
        """Check and tokenize every prompt with `process`, without starting any."""
        self._engine_thread.check_alive()
        count = len(prompts)
        if not isinstance(priorities, Iterable):
            priorities = [priorities or 0] * count
        per_prompt = params if isinstance(params, list | tuple) else None
        for name, values in (("sampling_params", per_prompt), ("priority", priorities)):
            if values is not None and len(values) != count:
                raise InvalidArgument(f"There are {count} prompts, but {name} has {len(values)}.")
        if per_prompt is None:
            with as_invalid_argument():
                parsed = self._prompt_parser.parse_params(params, tokenization_kwargs)
        loras = self.llm_engine._lora.resolve_all(lora_request, count)
        collectors = []
        for index, prompt in enumerate(prompts):
            with as_invalid_argument(f"Prompt {index}: " if count > 1 else ""):
                if per_prompt is not None:
                    parsed = self._prompt_parser.parse_params(
                        per_prompt[index], tokenization_kwargs
                    )
                request_id, priority = next(self._request_ids), priorities[index]
                collectors.append(process(request_id, prompt, parsed, priority, loras[index]))
        return collectors

    def _run_all(
        self,
        collectors: list[RequestOutputCollector],
        outputs: list[RequestOutput | None],
        use_tqdm: UseTqdm,
    ) -> list[RequestOutput]:
        """Run the requests by priority, a bounded number at a time, and fill in `outputs`."""
        self._training.prepare_to_generate()
        indexes = {collector: index for index, collector in enumerate(collectors)}
        waiting = deque(sorted(collectors, key=_running_order))
        running: set[RequestOutputCollector] = set()
        finished: SimpleQueue[RequestOutputCollector] = SimpleQueue()
        num_free_slots = self._engine_thread.max_in_flight
        try:
            with prompt_progress(use_tqdm, len(collectors)) as advance:
                while waiting or running:
                    while waiting and num_free_slots > 0:
                        collector = waiting.popleft()
                        running.add(collector)
                        num_free_slots -= collector.request.n
                        collector.start(RequestOutputKind.FINAL_ONLY, finished.put)
                    collector = finished.get()
                    output = collector.poll_catching_errors()
                    assert output
                    outputs[indexes[collector]] = output
                    running.remove(collector)
                    collector.release()
                    num_free_slots += collector.request.n
                    advance(output)
        finally:
            for collector in running:
                collector.abort()
            for collector in running:
                if outputs[indexes[collector]] is None:
                    outputs[indexes[collector]] = collector.get_completed_output()
        return [output for output in outputs if output]

    def _pool_prompts(
        self,
        prompts: object,
        params: object,
        options: CallOptions,
        build_outputs: BuildOutputs[PooledT],
        use_tqdm: UseTqdm,
    ) -> list[PooledT]:
        batch = _list_prompts(prompts)
        with _outputs_on_exception(len(batch)) as outputs:
            requests = self._pooling_parser.process_prompts(batch, params, options)
            return self._run_pooling(requests, build_outputs, outputs, use_tqdm)

    def _run_pooling(
        self,
        requests: list[ProcessedPoolingRequest],
        build_outputs: BuildOutputs[PooledT],
        outputs: list[Any],
        use_tqdm: UseTqdm,
    ) -> list[PooledT]:
        """Run the requests, and fill in `outputs` from its start."""
        self._training.prepare_to_generate()
        indexes = itertools.count()
        with (
            prompt_progress(use_tqdm, len(outputs)) as advance,
            closing(run_requests(self._engine_thread, requests)) as jobs,
        ):
            for job in jobs:
                for output in build_outputs(job, self._request_ids):
                    outputs[next(indexes)] = output
                    advance(output)
        return outputs


def _running_order(collector: RequestOutputCollector) -> tuple[int, bytes]:
    """A sort key: the priority, and then the tokens of a prompt that is to be scored.

    Evaluation sorts its prompts by length, which can put a question's choices so far apart that
    their prefix is evicted between them.
    """
    request = collector.request
    is_scored = request.sampling_per_prompt[0].prompt_logprobs is not None
    return request.priority, array("i", request.prompts[0]).tobytes() if is_scored else b""


def _list_prompts(given: object) -> list[Any]:
    """The prompts of an argument that holds one or several."""
    if not isinstance(given, Iterable):
        raise InvalidArgument(f"Expected one prompt or a list, not {type(given).__name__}.")
    batch = [given] if isinstance(given, str | bytes | Mapping) else list(given)
    if batch and isinstance(batch[0], Integral):  # One prompt of token ids.
        return [batch]
    return batch


def _list_conversations(messages: object) -> list[Any]:
    """The conversations of an argument that holds one or several."""
    if not isinstance(messages, Iterable):
        raise InvalidArgument(f"Expected a list of messages, not {type(messages).__name__}.")
    batch = [messages] if isinstance(messages, str | Mapping) else list(messages)
    if batch and isinstance(batch[0], Mapping):  # One conversation.
        return [batch]
    return batch


@contextmanager
def _outputs_on_exception(count: int) -> Iterator[list[Any]]:
    """Yield a list for the prompts' outputs, and attach it to any exception as `outputs`."""
    outputs: list[Any] = [None] * count
    try:
        yield outputs
    except BaseException as error:
        vars(error)["outputs"] = outputs
        if num_finished := count - outputs.count(None):
            error.add_note(
                f"{num_finished:,} of {count:,} prompts had finished: "
                "see this exception's `outputs`."
            )
        raise
