"""Resolves a request's sampling fields against the model's defaults, and checks them."""

import math
from collections.abc import Iterable, Iterator

import msgspec

from stoker import checks
from stoker.config import Config
from stoker.engine.generation_config import GenerationDefaults, LogitsProcessorConfig
from stoker.engine.request import GenerationRequest, SamplingFields
from stoker.errors import RequestError
from stoker.ipc.engine_messages import ResolvedSampling, StructuredOutputSpec
from stoker.ipc.model_info import ModelInfo
from stoker.text.tokenizer import Tokenizer

MAX_STRING_CHARACTERS = 1024  # Of a stop string or a bad word.
MAX_LOGPROB_TOKEN_IDS = 128
MAX_LOGIT_BIAS = 100.0
# The sampler works in float32. Past these bounds, a value would round to zero or infinity.
_MIN_FLOAT = 1e-30
_MAX_FLOAT = 1e30
# Texts after which a word is tokenized on its own. No single one works for every tokenizer.
_WORD_CONTEXTS = ("\n", "0", ".")


class SamplingResolver:
    """Builds the `ResolvedSampling` for a worker, from a request and the generation config."""

    def __init__(
        self,
        config: Config,
        model_info: ModelInfo,
        tokenizer: Tokenizer | None,
        defaults: GenerationDefaults,
    ) -> None:
        self._vocab_size = model_info.output_vocab_size
        self._max_model_len = model_info.max_model_len
        self._defaults = defaults
        self._limits = config.limits
        self._tokenizer = tokenizer
        self.eos_token_ids = [
            token for token in defaults.eos_token_ids if 0 <= token < self._vocab_size
        ]
        self._processors = processors = defaults.processors or LogitsProcessorConfig()
        biases = self._merge_sequence_biases(processors)
        token_bias = {ids[0]: bias for ids, bias in biases.items() if len(ids) == 1}
        banned = [token for token, bias in token_bias.items() if bias == -math.inf]
        self._suppressed_ids = self._filter_in_vocabulary([*processors.suppress_tokens, *banned])
        self._begin_suppressed_ids = self._filter_in_vocabulary(processors.begin_suppress_tokens)
        self._token_bias = {token: bias for token, bias in token_bias.items() if bias > -math.inf}
        self._sequence_bias = tuple((ids, bias) for ids, bias in biases.items() if len(ids) > 1)

    def resolve_sampling(
        self, request: GenerationRequest, spec: StructuredOutputSpec | None
    ) -> ResolvedSampling:
        """Check the request's sampling fields and fill in defaults. The seed is set later."""
        fields = request.sampling_fields
        values = self._defaults.sampling.overridden_by(fields)
        values.check_ranges()
        if values.temperature == 0 and fields.n > 1:
            raise RequestError(f"n must be 1 when temperature is 0, not {fields.n}.", param="n")
        max_tokens = self._resolve_max_tokens(request)
        checks.require_range("min_tokens", fields.min_tokens, 0)
        if fields.min_tokens > max_tokens:
            raise RequestError(
                f"min_tokens is above {request.max_tokens_field}, which is {max_tokens}.",
                param="min_tokens",
            )
        checks.require_token_ids("stop_token_ids", fields.stop_token_ids, self._vocab_size)
        checks.require_at_most("logprob_token_ids", fields.logprob_token_ids, MAX_LOGPROB_TOKEN_IDS)
        checks.require_token_ids("logprob_token_ids", fields.logprob_token_ids, self._vocab_size)
        if fields.logprob_token_ids and request.logprobs is None:
            raise RequestError("logprob_token_ids needs logprobs.", param="logprob_token_ids")

        stop_ids = fields.stop_token_ids
        eos_token_ids = [] if fields.ignore_eos else self.eos_token_ids
        ngram_size = self._processors.no_repeat_ngram_size
        min_tokens = fields.min_tokens or self._processors.min_new_tokens
        if spec and spec.grammar:
            ngram_size = 0  # A grammar may demand repetition, as JSON's punctuation does.
            # EOS is the only way out of a grammar, and nothing valid could follow it.
            eos_token_ids = self.eos_token_ids
            stop_ids = self._stop_ids_under_grammar(fields)
            spec = msgspec.structs.replace(spec, stop_token_ids=tuple(stop_ids))
        temperature = values.temperature
        if temperature > 0:
            temperature = max(temperature, _MIN_FLOAT)

        sampling = ResolvedSampling(
            max_tokens=max_tokens,
            min_tokens=min_tokens or 0,
            temperature=temperature,
            top_k=values.top_k if 0 < values.top_k < self._vocab_size else 0,
            top_p=max(values.top_p, _MIN_FLOAT),
            min_p=values.min_p,
            repetition_penalty=min(max(values.repetition_penalty, _MIN_FLOAT), _MAX_FLOAT),
            frequency_penalty=values.frequency_penalty,
            presence_penalty=values.presence_penalty,
            stop_token_ids=frozenset(stop_ids + eos_token_ids),
            allowed_token_ids=self._resolve_allowed_ids(fields),
            logit_bias=self._resolve_logit_bias(fields),
            bad_words_token_ids=self._tokenize_bad_words(fields),
            min_length=self._processors.min_length if min_tokens is None else 0,
            suppress_token_ids=self._suppressed_ids,
            begin_suppress_token_ids=self._begin_suppressed_ids,
            sequence_bias=self._sequence_bias,
            no_repeat_ngram_size=ngram_size,
            structured_output=spec,
            logprobs=self._resolve_num_logprobs(request.logprobs_field, request.logprobs),
            logprob_token_ids=tuple(dict.fromkeys(fields.logprob_token_ids)),
            prompt_logprobs=self._resolve_num_logprobs("prompt_logprobs", fields.prompt_logprobs),
        )
        self._check_some_token_is_allowed(sampling)
        return sampling

    def resolve_stop_strings(self, fields: SamplingFields) -> list[str]:
        """The request's stop strings, followed by those of the generation config."""
        stop_strings = [fields.stop] if isinstance(fields.stop, str) else fields.stop
        self._check_strings("stop", stop_strings, self._limits.max_stop_strings)
        if fields.ignore_eos:  # The model's own stop strings count as EOS.
            return stop_strings
        from_model = self._processors.stop_strings
        if isinstance(from_model, str):
            from_model = (from_model,)
        return stop_strings + [string for string in from_model if string]

    def _filter_in_vocabulary(self, ids: Iterable[int]) -> tuple[int, ...]:
        return tuple(sorted({token for token in ids if 0 <= token < self._vocab_size}))

    def _merge_sequence_biases(
        self, processors: LogitsProcessorConfig
    ) -> dict[tuple[int, ...], float]:
        """`sequence_bias`, with each of `bad_words_ids` added as a bias of minus infinity.

        As in transformers, an EOS token is never a bad word.
        """
        eos_sequences = {(token,) for token in self.eos_token_ids}
        bad_words = {ids: -math.inf for ids in processors.bad_words_ids if ids not in eos_sequences}
        biases = dict(processors.sequence_bias) | bad_words
        return {ids: bias for ids, bias in biases.items() if ids[-1] < self._vocab_size}

    def _stop_ids_under_grammar(self, fields: SamplingFields) -> list[int]:
        """The `stop_token_ids` that add no text to the answer, so that it still matches."""
        tokenizer = checks.require_tokenizer("stop_token_ids", self._tokenizer)
        ids = {token for token in fields.stop_token_ids if token < tokenizer.vocab_size}
        return sorted(ids & tokenizer.special_ids if fields.include_stop_str_in_output else ids)

    def _resolve_max_tokens(self, request: GenerationRequest) -> int:
        max_tokens = request.sampling_fields.max_tokens
        field = request.max_tokens_field
        if max_tokens is None:
            max_tokens = self._defaults.max_tokens or self._max_model_len
        elif max_tokens > self._max_model_len:
            checks.raise_context_exceeded(
                field, self._max_model_len, f"{field} is {checks.short_repr(max_tokens)}"
            )
        checks.require_range(field, max_tokens, 0 if request.allow_zero_max_tokens else 1)
        return min(max_tokens, self._defaults.max_tokens_cap or max_tokens)

    def _resolve_num_logprobs(self, field: str, count: int | None) -> int | None:
        """How many top logprobs to report. In a request or the limit, -1 is the vocabulary."""
        if count is None:
            return None
        if count == -1:
            count = self._vocab_size
        limit = self._limits.max_logprobs
        checks.require_range(field, count, 0, self._vocab_size if limit == -1 else limit)
        return count

    def _resolve_allowed_ids(self, fields: SamplingFields) -> tuple[int, ...]:
        if fields.allowed_token_ids == []:
            raise RequestError("allowed_token_ids is empty.", param="allowed_token_ids")
        allowed = set(fields.allowed_token_ids or ())
        checks.require_token_ids("allowed_token_ids", allowed, self._vocab_size)
        return tuple(allowed)

    def _resolve_logit_bias(self, fields: SamplingFields) -> tuple[tuple[int, float], ...]:
        """The request's biases, clamped, plus the generation config's biases on single tokens."""
        checks.require_at_most("logit_bias", fields.logit_bias, self._vocab_size)
        bias = {}
        for key, value in fields.logit_bias.items():
            if not math.isfinite(value):
                raise RequestError(f"logit_bias holds {value}.", param="logit_bias")
            try:
                bias[int(key)] = min(max(value, -MAX_LOGIT_BIAS), MAX_LOGIT_BIAS)
            except ValueError:
                raise RequestError(
                    f"logit_bias has the key {checks.short_repr(key)}, which is not a token id.",
                    param="logit_bias",
                ) from None
        checks.require_token_ids("logit_bias", bias, self._vocab_size)
        for token, value in self._token_bias.items():
            bias[token] = bias.get(token, 0.0) + value
        return tuple(bias.items())

    def _tokenize_bad_words(self, fields: SamplingFields) -> tuple[tuple[int, ...], ...]:
        self._check_strings("bad_words", fields.bad_words, self._limits.max_num_bad_words)
        sequences: set[tuple[int, ...]] = set()
        for word in fields.bad_words:
            tokenizer = checks.require_tokenizer("bad_words", self._tokenizer)
            # A word has different tokens at the start of a text and after a space.
            stripped = word.lstrip()
            spellings = (stripped, f" {stripped}") if stripped else (word,)
            for spelling in spellings:
                for ids in _tokenizations(tokenizer, spelling):
                    checks.require_token_ids("bad_words", ids, self._vocab_size)
                    sequences.add(tuple(ids))
        return tuple(sequences - {()})

    def _check_strings(self, field: str, strings: list[str], max_count: int) -> None:
        checks.require_at_most(field, strings, max_count)
        for string in strings:
            checks.require_tokenizer(field, self._tokenizer)
            if not 0 < len(string) <= MAX_STRING_CHARACTERS:
                raise RequestError(
                    f"Each string in {field} must have 1 to {MAX_STRING_CHARACTERS:,} characters.",
                    param=field,
                )

    def _check_some_token_is_allowed(self, sampling: ResolvedSampling) -> None:
        banned = {word[0] for word in sampling.bad_words_token_ids if len(word) == 1}
        if sampling.min_tokens and not (
            sampling.structured_output and sampling.structured_output.grammar
        ):
            banned |= sampling.stop_token_ids
        suppressed = {*sampling.suppress_token_ids, *sampling.begin_suppress_token_ids}
        if sampling.allowed_token_ids and suppressed.issuperset(sampling.allowed_token_ids):
            raise RequestError(
                "allowed_token_ids holds only tokens that the generation config suppresses.",
                param="allowed_token_ids",
            )
        if banned.issuperset(sampling.allowed_token_ids or range(self._vocab_size)):
            raise RequestError(
                "allowed_token_ids, bad_words and min_tokens together leave no token to choose.",
                param="allowed_token_ids" if sampling.allowed_token_ids else "min_tokens",
            )


def _tokenizations(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """The token ids of `text` alone, and inside a longer text.

    They can differ, because SentencePiece puts a space in front of a whole text.
    """
    yield tokenizer.encode(text, special=False)
    text_bytes = text.encode()
    for context in _WORD_CONTEXTS:
        ids = tokenizer.encode(context + text, special=False)
        start = len(ids)
        tail_bytes = b""
        while start and len(tail_bytes) < len(text_bytes):
            start -= 1
            tail_bytes = tokenizer.token_bytes(ids[start]) + tail_bytes
        if tail_bytes == text_bytes:
            yield ids[start:]
            return
