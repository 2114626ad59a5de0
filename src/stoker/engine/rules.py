"""Admission's part in sampling: from a request's options to the rules that choose its tokens."""

import math
from collections.abc import Iterable, Iterator

import msgspec

from stoker.config import Config
from stoker.engine import checks
from stoker.engine.defaults import Defaults, Knobs
from stoker.engine.generation_config import Processors
from stoker.engine.request import Options, Request
from stoker.errors import RequestError
from stoker.messages import Guidance, ModelFacts, Sampling
from stoker.text.tokenizer import Tokenizer

MAX_WORD_CHARACTERS = 1024  # Of a stop string or a bad word.
MAX_LOGPROB_IDS = 128
MAX_BIAS = 100.0
# The sampler works in float32. Past these, a value would round to zero or infinity.
_TINY, _HUGE = 1e-30, 1e30
# Texts after which a word is tokenized on its own. No one of them is so for every tokenizer.
_WORD_CONTEXTS = ("\n", "0", ".")


class Rules:
    def __init__(
        self, config: Config, facts: ModelFacts, tokenizer: Tokenizer | None, defaults: Defaults
    ) -> None:
        self._facts, self._defaults = facts, defaults
        self._limits, self._tokenizer = config.limits, tokenizer
        self.end_ids = [token for token in defaults.end_ids if 0 <= token < facts.output_ids]
        self._processors = processors = defaults.processors or Processors()
        biases = self._sequence_biases(processors)
        single = {ids[0]: bias for ids, bias in biases.items() if len(ids) == 1}
        banned = [token for token, bias in single.items() if bias == -math.inf]
        self._suppressed = self._known([*processors.suppress_tokens, *banned])
        self._begin_suppressed = self._known(processors.begin_suppress_tokens)
        self._token_bias = {token: bias for token, bias in single.items() if bias > -math.inf}
        self._sequence_bias = tuple((ids, bias) for ids, bias in biases.items() if len(ids) > 1)

    def sampling(self, request: Request, guidance: Guidance | None) -> Sampling:
        options, vocab = request.options, self._facts.output_ids
        given = {name: getattr(options, name) for name in Knobs.__struct_fields__}
        given = {name: value for name, value in given.items() if value is not None}
        knobs = msgspec.structs.replace(self._defaults.knobs, **given)
        knobs.check()
        if knobs.temperature == 0 and options.n > 1:
            raise RequestError(f"n must be 1 when temperature is 0, not {options.n}.", param="n")
        max_tokens = self._max_tokens(request)
        checks.within("min_tokens", options.min_tokens, 0)
        if options.min_tokens > max_tokens:
            raise RequestError(
                f"min_tokens is above {request.max_tokens_field}, which is {max_tokens}.",
                param="min_tokens",
            )
        checks.token_ids("stop_token_ids", options.stop_token_ids, vocab)
        checks.at_most("logprob_token_ids", options.logprob_token_ids, MAX_LOGPROB_IDS)
        checks.token_ids("logprob_token_ids", options.logprob_token_ids, vocab)
        if options.logprob_token_ids and request.logprobs is None:
            raise RequestError("logprob_token_ids needs logprobs.", param="logprob_token_ids")
        stop_ids, ends = options.stop_token_ids, not options.ignore_eos
        ngram_size = self._processors.no_repeat_ngram_size
        min_tokens = options.min_tokens or self._processors.min_new_tokens
        if guidance and guidance.grammar:
            ngram_size = 0  # A grammar may demand repetition, as JSON's punctuation does.
            # An end is the only way out of a grammar, and nothing valid could follow it.
            stop_ids, ends = self._stop_ids_after_grammar(options), True
            guidance = msgspec.structs.replace(guidance, stop_ids=tuple(stop_ids))
        sampling = Sampling(
            max_tokens=max_tokens,
            min_tokens=min_tokens or 0,
            temperature=knobs.temperature and max(knobs.temperature, _TINY),
            top_k=knobs.top_k if 0 < knobs.top_k < vocab else 0,
            top_p=max(knobs.top_p, _TINY),
            min_p=knobs.min_p,
            repetition_penalty=min(max(knobs.repetition_penalty, _TINY), _HUGE),
            frequency_penalty=knobs.frequency_penalty,
            presence_penalty=knobs.presence_penalty,
            stop_ids=frozenset(stop_ids + self.end_ids * ends),
            allowed_ids=self._allowed(options),
            bias=self._bias(options),
            bad_words=self._bad_words(options),
            min_length=self._processors.min_length if min_tokens is None else 0,
            suppressed_ids=self._suppressed,
            begin_suppressed_ids=self._begin_suppressed,
            sequence_bias=self._sequence_bias,
            no_repeat_ngram_size=ngram_size,
            guidance=guidance,
            logprobs=self._alternatives(request.logprobs_field, request.logprobs),
            logprob_ids=tuple(dict.fromkeys(options.logprob_token_ids)),
            prompt_logprobs=self._alternatives("prompt_logprobs", options.prompt_logprobs),
        )
        self._check_some_token_is_left(sampling)
        return sampling

    def _known(self, ids: Iterable[int]) -> tuple[int, ...]:
        return tuple(sorted({token for token in ids if 0 <= token < self._facts.output_ids}))

    def _sequence_biases(self, processors: Processors) -> dict[tuple[int, ...], float]:
        """A bad word is a bias of minus infinity. As in transformers, no end of text is one."""
        ends = {(token,) for token in self.end_ids}
        bad = {ids: -math.inf for ids in processors.bad_words_ids if ids not in ends}
        biases = dict(processors.sequence_bias) | bad
        return {ids: bias for ids, bias in biases.items() if ids[-1] < self._facts.output_ids}

    def _stop_ids_after_grammar(self, options: Options) -> list[int]:
        """Not those whose text would be added to the answer, which would then no longer match."""
        tokenizer = checks.has_tokenizer("stop_token_ids", self._tokenizer)
        ids = {token for token in options.stop_token_ids if token < tokenizer.size}
        return sorted(ids & tokenizer.special_ids if options.include_stop_str_in_output else ids)

    def _max_tokens(self, request: Request) -> int:
        wanted, field = request.options.max_tokens, request.max_tokens_field
        if wanted is None:
            wanted = self._defaults.max_tokens or self._facts.max_len
        elif wanted > self._facts.max_len:
            checks.too_long(field, self._facts.max_len, f"{field} is {checks.shown(wanted)}")
        checks.within(field, wanted, 0 if request.may_only_score else 1)
        return min(wanted, self._defaults.max_tokens_cap or wanted)

    def _alternatives(self, field: str, count: int | None) -> int | None:
        if count is None:
            return None
        vocab, limit = self._facts.output_ids, self._limits.logprobs
        count = vocab if count == -1 else count
        checks.within(field, count, 0, vocab if limit == -1 else limit)
        return count

    def _allowed(self, options: Options) -> tuple[int, ...]:
        if options.allowed_token_ids == []:
            raise RequestError("allowed_token_ids is empty.", param="allowed_token_ids")
        allowed = set(options.allowed_token_ids or ())
        checks.token_ids("allowed_token_ids", allowed, self._facts.output_ids)
        return tuple(allowed)

    def _bias(self, options: Options) -> tuple[tuple[int, float], ...]:
        checks.at_most("logit_bias", options.logit_bias, self._facts.output_ids)
        bias = {}
        for key, value in options.logit_bias.items():
            if not math.isfinite(value):
                raise RequestError(f"logit_bias holds {value}.", param="logit_bias")
            try:
                bias[int(key)] = min(max(value, -MAX_BIAS), MAX_BIAS)
            except ValueError:
                raise RequestError(
                    f"logit_bias has the key {checks.shown(key)}, which is no token id.",
                    param="logit_bias",
                ) from None
        checks.token_ids("logit_bias", bias, self._facts.output_ids)
        for token, value in self._token_bias.items():
            bias[token] = bias.get(token, 0.0) + value
        return tuple(bias.items())

    def _bad_words(self, options: Options) -> tuple[tuple[int, ...], ...]:
        words: set[tuple[int, ...]] = set()
        for word in self._words("bad_words", options.bad_words, self._limits.bad_words):
            tokenizer = checks.has_tokenizer("bad_words", self._tokenizer)
            # At the start of a text and after a space, a word has different tokens.
            for spelling in (word.lstrip() or word, f" {word.lstrip()}" if word.strip() else word):
                for ids in _tokenizations(tokenizer, spelling):
                    checks.token_ids("bad_words", ids, self._facts.output_ids)
                    words.add(tuple(ids))
        return tuple(words - {()})

    def stops(self, options: Options) -> list[str]:
        stops = [options.stop] if isinstance(options.stop, str) else options.stop
        stops = self._words("stop", stops, self._limits.stop_strings)
        if options.ignore_eos:  # The model's own stop strings are ends of text.
            return stops
        own = self._processors.stop_strings
        return [*stops, *filter(None, [own] if isinstance(own, str) else own)]

    def _words(self, field: str, words: list[str], limit: int) -> list[str]:
        checks.at_most(field, words, limit)
        for word in words:
            checks.has_tokenizer(field, self._tokenizer)
            if not 0 < len(word) <= MAX_WORD_CHARACTERS:
                raise RequestError(
                    f"Each string in {field} must have 1 to {MAX_WORD_CHARACTERS:,} characters.",
                    param=field,
                )
        return words

    def _check_some_token_is_left(self, sampling: Sampling) -> None:
        banned = {word[0] for word in sampling.bad_words if len(word) == 1}
        if sampling.min_tokens and not (sampling.guidance and sampling.guidance.grammar):
            banned |= sampling.stop_ids
        suppressed = {*sampling.suppressed_ids, *sampling.begin_suppressed_ids}
        if sampling.allowed_ids and suppressed.issuperset(sampling.allowed_ids):
            raise RequestError(
                "allowed_token_ids holds only tokens that the generation config suppresses.",
                param="allowed_token_ids",
            )
        if banned.issuperset(sampling.allowed_ids or range(self._facts.output_ids)):
            raise RequestError(
                "allowed_token_ids, bad_words and min_tokens together leave no token to choose.",
                param="allowed_token_ids" if sampling.allowed_ids else "min_tokens",
            )


def _tokenizations(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """Alone, and inside a longer text: SentencePiece puts a space in front of a whole text."""
    yield tokenizer.encode(text, special=False)
    wanted = text.encode()
    for context in _WORD_CONTEXTS:
        ids = tokenizer.encode(context + text, special=False)
        start, spelled = len(ids), b""
        while start and len(spelled) < len(wanted):
            start -= 1
            spelled = tokenizer.piece(ids[start]) + spelled
        if spelled == wanted:
            yield ids[start:]
            return
