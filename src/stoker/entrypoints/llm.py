"""`LLM`: a list of prompts goes in, and a list of outputs comes out."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NoReturn, Self

from stoker.entrypoints.embedded import refuse_adapter
from stoker.entrypoints.engine_args import EngineArgs
from stoker.entrypoints.llm_engine import LLMEngine
from stoker.offline.bar import UseTqdm, prompt_progress
from stoker.offline.call import Call
from stoker.offline.intake import CallOptions
from stoker.offline.outputs import RequestOutput
from stoker.offline.params import (
    InvalidArgument,
    PromptType,
    RequestOutputKind,
    SamplingParams,
    as_arguments,
)

Params = SamplingParams | Sequence[SamplingParams] | None
Message = Mapping[str, Any]

_UNBUILT = (
    *("embed", "encode", "classify", "score", "reward", "beam_search", "get_metrics"),
    *("sleep", "wake_up", "collective_rpc", "apply_model", "start_profile", "stop_profile"),
)


class LLM:
    """A model in processes of its own. The keywords are the flags of `stoker serve`."""

    def __init__(self, model: str | os.PathLike[str], **keywords: Any) -> None:
        if keywords.get("disable_log_stats") is None:
            keywords["disable_log_stats"] = True  # The progress bar says the same.
        self.llm_engine = LLMEngine(model, **keywords)
        self.model_config = self.llm_engine.model_config
        self._host, self._intake = self.llm_engine._host, self.llm_engine._intake
        self._ids = map(str, itertools.count())

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**engine_args.keywords())

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType] | None = None,
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: object = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. All are checked before any of them runs.

        If Ctrl-C or an error ends the call, the exception's `outputs` has the finished ones, with
        None in place of the rest.
        """
        refuse_adapter(lora_request)
        given: Any = prompts if prompt_token_ids is None else prompt_token_ids
        if not isinstance(given, Iterable):
            raise InvalidArgument(f"Expected one prompt or a list, not {type(given).__name__}.")
        each = [given] if isinstance(given, str | bytes | Mapping) else list(given)
        if each and isinstance(each[0], Integral):
            each = [each]
        admit = self._intake.text
        with _outputs_on_exception(len(each)) as outputs:
            calls = self._admit(admit, each, sampling_params, priority, tokenization_kwargs)
            return self._run(calls, outputs, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        lora_request: object = None,
        priority: Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """For one conversation or a list of them. Tool calls and reasoning stay in the text."""
        refuse_adapter(lora_request)
        if not isinstance(messages, Iterable):
            raise InvalidArgument(f"Expected a list of messages, not {type(messages).__name__}.")
        with as_arguments():
            service = self._intake.service_with(chat_template, chat_template_content_format)
        shared = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }

        def admit(name: str, conversation: object, options: CallOptions, priority: object) -> Call:
            fields = shared | {"messages": conversation}
            return self._intake.chat(name, fields, options, priority, service)

        each: list[Any] = [messages] if isinstance(messages, str | Mapping) else list(messages)
        if each and isinstance(each[0], Mapping):
            each = [each]
        with _outputs_on_exception(len(each)) as outputs:
            calls = self._admit(admit, each, sampling_params, priority, tokenization_kwargs)
            return self._run(calls, outputs, use_tqdm)

    def get_tokenizer(self) -> Any:
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        return self._intake.default_params()

    def reset_prefix_cache(self) -> bool:
        return self.llm_engine.reset_prefix_cache()

    def shutdown(self) -> None:
        """End the engine's processes. So does dropping the last reference, and exiting."""
        self.llm_engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            problem = "is not built yet" if name in _UNBUILT else "does not exist"
            raise AttributeError(f"LLM.{name} {problem}.")

    def _admit(
        self,
        admit: Callable[[str, object, CallOptions, object], Call],
        prompts: list[object],
        params: Params,
        priorities: Sequence[int] | None,
        tokenization: Mapping[str, Any] | None,
    ) -> list[Call]:
        self._host.check()
        count = len(prompts)
        own = params if isinstance(params, list | tuple) else None
        for name, values in (("sampling_params", own), ("priority", priorities)):
            if values is not None and len(values) != count:
                raise InvalidArgument(f"There are {count} prompts, but {name} has {len(values)}.")
        with as_arguments():
            shared = self._intake.options(params, tokenization) if own is None else None
        calls = []
        for index, prompt in enumerate(prompts):
            with as_arguments(f"Prompt {index}: " if count > 1 else ""):
                options = shared or self._intake.options(own and own[index], tokenization)
                priority = 0 if priorities is None else priorities[index]
                calls.append(admit(next(self._ids), prompt, options, priority))
        return calls

    def _run(
        self, calls: list[Call], outputs: list[RequestOutput | None], use_tqdm: UseTqdm
    ) -> list[RequestOutput]:
        """Fills `outputs` as the calls finish."""
        places = {call: index for index, call in enumerate(calls)}
        waiting = deque(sorted(calls, key=lambda call: call.job.options.priority))
        room, running = self._host.window, set[Call]()
        ended: SimpleQueue[Call] = SimpleQueue()
        try:
            with prompt_progress(use_tqdm, len(calls)) as advance:
                while waiting or running:
                    while waiting and room > 0:
                        running.add(call := waiting.popleft())
                        room -= call.job.options.n
                        call.start(RequestOutputKind.FINAL_ONLY, ended.put)
                    call = ended.get()
                    output = call.take_or_mark()
                    assert output
                    outputs[places[call]] = output
                    running.remove(call)
                    call.release()
                    room += call.job.options.n
                    advance(output)
        finally:
            for call in running:
                call.abort()
            for call in running:
                outputs[places[call]] = outputs[places[call]] or call.completed_output()
        return [output for output in outputs if output]


@contextmanager
def _outputs_on_exception(count: int) -> Iterator[list[RequestOutput | None]]:
    """A place for each prompt's output. Any exception carries the list out, as `outputs`."""
    outputs: list[RequestOutput | None] = [None] * count
    try:
        yield outputs
    except BaseException as error:
        vars(error)["outputs"] = outputs
        if finished := count - outputs.count(None):
            error.add_note(
                f"{finished:,} of {count:,} prompts had finished: see this exception's `outputs`."
            )
        raise
