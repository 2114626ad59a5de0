"""One choice of a request: from a replica's outputs to text, stop strings and a finish reason."""

from stoker.engine.request import Delta, Job
from stoker.errors import GenerationFailed, RequestError
from stoker.messages import Logprobs, Output
from stoker.text.detokenizer import Detokenizer
from stoker.text.stops import StopStrings
from stoker.text.tokenizer import Tokenizer


class Choice:
    def __init__(self, job: Job, index: int, tokenizer: Tokenizer | None) -> None:
        options = job.options
        self.index = index
        self.prompt = job.prompts[index // options.n]
        self.produced = 0
        self.cached: int | None = None
        self.finished = False
        self._job = job
        self._scores: list[Logprobs] | None = None if options.prompt_logprobs is None else []
        skip = options.skip_special_tokens
        self._text = Detokenizer(tokenizer, self.prompt, skip, job.tag_ids) if tokenizer else None
        stops = job.stops if job.stops_apply else []
        self._stops = StopStrings(stops, options.include_stop_str_in_output, job.thinking)

    def advance(self, output: Output) -> Delta | None:
        if self.finished:  # The replica ran on before it heard of a stop string.
            return None
        if output.ending == "not_finite":
            raise GenerationFailed(
                "The model produced logits that are not finite for this request.",
                "If it runs in float16, try --dtype bfloat16.",
            )
        if output.ending == "stalled":
            raise GenerationFailed(
                f"The request made no progress after {self.produced} tokens, and was ended.",
                "This is a fault in the server: see its log.",
            )
        field = self._job.constraint_field
        if output.ending == "grammar_failed":
            raise RequestError(
                f"{field or 'thinking_token_budget'} could not be enforced after {self.produced} "
                "tokens: it is too complex there, or nothing can follow.",
                "Simplify it.",
                param=field or "thinking_token_budget",
            )
        if output.ending == "all_masked" and field:
            raise RequestError(
                f"allowed_token_ids, bad_words and min_tokens left no token that {field} allows.",
                param=field,
            )
        if output.ending == "all_masked":
            raise RequestError(
                "allowed_token_ids, bad_words and min_tokens together left no token to choose.",
                param="bad_words",
            )
        if self.cached is None:
            self.cached = output.cached
        if self._scores is not None:
            self._scores += output.prompt_logprobs or ()
        if output.token is None and output.ending is None:
            return None

        delta = Delta(self.index, "", output.token, output.logprobs, self._scores, output.ending)
        self._scores = None
        self.produced += output.token is not None
        delta.text = self._decode(output)
        if self._stops.found is not None:
            delta.finish_reason, delta.stop_reason = "stop", self._stops.found
        elif output.ending == "stop" and output.token != self._job.quiet_stop_id:
            delta.stop_reason = output.token
        self.finished = delta.finish_reason is not None
        return delta

    def _decode(self, output: Output) -> str:
        if self._text is None or output.token is None:
            return ""
        options = self._job.options
        hidden = output.ending == "stop" and not options.include_stop_str_in_output
        armed, last = self.produced > options.min_tokens, output.ending is not None
        text = ""
        if not hidden and (skipped := self._text.skipped(output.token)):
            text = self._stops.push_skipped(skipped, armed=armed)
            if self._stops.found is not None:
                return text
        new = "" if hidden else self._text.push(output.token)
        if last:
            new += self._text.flush()
        return text + self._stops.push(new, armed=armed, last=last)
