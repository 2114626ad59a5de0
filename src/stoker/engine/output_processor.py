"""Turns a worker's outputs into text, and finds stop strings and the finish reason."""

from typing import NoReturn

from stoker.engine.request import ChoiceDelta, ProcessedRequest
from stoker.errors import GenerationFailed, RequestError
from stoker.ipc.engine_messages import EngineCoreOutput, Logprobs
from stoker.text.detokenizer import Detokenizer
from stoker.text.stop_strings import StopStringMatcher
from stoker.text.tokenizer import Tokenizer


class OutputProcessor:
    """Detokenizes one choice of a request: each `EngineCoreOutput` becomes a `ChoiceDelta`."""

    def __init__(self, request: ProcessedRequest, index: int, tokenizer: Tokenizer | None) -> None:
        self.index = index
        self.prompt = request.prompts[index // request.n]
        self.num_output_tokens = 0
        self.num_cached_tokens: int | None = None  # None until the first output.
        self.is_finished = False
        self._options = options = request.text_options
        self._constraint_field = request.constraint_field
        # Collected over the prefill's steps, and given out with the first delta.
        self._prompt_logprobs: list[Logprobs] | None = None
        if request.sampling_per_prompt[0].prompt_logprobs is not None:
            self._prompt_logprobs = []
        self._detokenizer = None
        if tokenizer:
            self._detokenizer = Detokenizer(
                tokenizer, self.prompt, options.skip_special_tokens, options.parser_token_ids
            )
        self._stop_strings = StopStringMatcher(
            options.stop_strings,
            options.include_stop_str_in_output,
            options.reasoning,
            options.make_segmenter() if options.make_segmenter else None,
        )

    def process(self, output: EngineCoreOutput) -> ChoiceDelta | None:
        """The delta for an output, if it has one. An output that reports a failure raises it."""
        if self.is_finished:  # The worker ran on until it heard of the stop string.
            return None
        finish_reason = output.finish_reason
        if finish_reason == "abort":
            return self._abort()
        if finish_reason is not None and finish_reason != "stop" and finish_reason != "length":
            self._raise_failure(finish_reason)
        if self.num_cached_tokens is None:
            self.num_cached_tokens = output.num_cached_tokens
        if self._prompt_logprobs is not None:
            self._prompt_logprobs += output.prompt_logprobs or ()
        if output.new_token_id is None and finish_reason is None:
            return None

        delta = ChoiceDelta(
            self.index,
            "",
            output.new_token_id,
            output.logprobs,
            self._prompt_logprobs,
            finish_reason,
        )
        self._prompt_logprobs = None
        if output.new_token_id is not None:
            self.num_output_tokens += 1
        delta.text = self._detokenize(output)
        if self._stop_strings.matched is not None:
            delta.finish_reason = "stop"
            delta.stop_reason = self._stop_strings.matched
        elif finish_reason == "stop" and output.new_token_id != self._options.eos_token_id:
            delta.stop_reason = output.new_token_id
        self.is_finished = delta.finish_reason is not None
        return delta

    def _abort(self) -> ChoiceDelta:
        """The last delta of an aborted choice, with any text that was held back."""
        self.is_finished = True
        rest = self._detokenizer.flush() if self._detokenizer else ""
        text = self._stop_strings.push(rest, may_stop=False, is_last=True)
        return ChoiceDelta(self.index, text, finish_reason="abort")

    def _raise_failure(self, finish_reason: str) -> NoReturn:
        field = self._constraint_field
        if finish_reason == "not_finite":
            raise GenerationFailed(
                "The model produced logits that are not finite for this request.",
                "If it runs in float16, try --dtype bfloat16.",
            )
        if finish_reason == "stalled":
            raise GenerationFailed(
                f"The request made no progress after {self.num_output_tokens} tokens, "
                "and was ended.",
                "This is a fault in the server: see its log.",
            )
        if finish_reason == "encoder_failed":
            raise RequestError(
                "The model's vision tower could not encode an image. The server's log says why.",
                "Leave out any mm_processor_kwargs, or try an image of another size.",
                param="messages",
            )
        if finish_reason == "grammar_failed":
            field = field or "thinking_token_budget"
            raise RequestError(
                f"{field} could not be enforced after {self.num_output_tokens} tokens: "
                "it is too complex at that point, or it allows no next token.",
                "Simplify it.",
                param=field,
            )
        assert finish_reason == "all_masked", finish_reason
        if field:
            raise RequestError(
                f"allowed_token_ids, bad_words and min_tokens left no token that {field} allows.",
                param=field,
            )
        raise RequestError(
            "allowed_token_ids, bad_words and min_tokens together left no token to choose.",
            param="bad_words",
        )

    def _detokenize(self, output: EngineCoreOutput) -> str:
        """The text that this token releases. Text that may begin a stop string is held back."""
        if self._detokenizer is None or output.new_token_id is None:
            return ""
        hide_token = output.finish_reason == "stop" and not self._options.include_stop_str_in_output
        may_stop = self.num_output_tokens > self._options.min_tokens
        is_last = output.finish_reason is not None
        text = ""
        if not hide_token and (skipped := self._detokenizer.skipped_text(output.new_token_id)):
            text = self._stop_strings.push_skipped(skipped, may_stop=may_stop)
            if self._stop_strings.matched is not None:
                return text
        new_text = "" if hide_token else self._detokenizer.push(output.new_token_id)
        if is_last:
            new_text += self._detokenizer.flush()
        return text + self._stop_strings.push(new_text, may_stop=may_stop, is_last=is_last)
