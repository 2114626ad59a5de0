"""The one place where a request is checked. What passes cannot harm a replica.

Limits come before any work that grows with the value. Tokenizing is slow, so call this off the
event loop.
"""

import hashlib
import math
import random
from array import array
from typing import NoReturn

import msgspec

from stoker.config import Config
from stoker.engine import checks
from stoker.engine.defaults import Defaults, Knobs
from stoker.engine.request import Job, Options, Prompt, Request
from stoker.errors import RequestError
from stoker.messages import ModelFacts, Sampling
from stoker.text.tokenizer import Tokenizer

MAX_REQUEST_TOKENS = 4_000_000  # Prompt tokens times n.
MAX_LOGPROBS = 1_000_000  # Held for one reply: tokens times n times the alternatives.
MAX_RULE_ENTRIES = 1_000_000  # Choices times the ids in biases, masks and stops.
MAX_TEXT_CHARACTERS = 4_000_000  # Tokenizing takes a hundred times a text's size in memory.
MAX_WORD_CHARACTERS = 1024  # Of a stop string or a bad word.
MAX_LOGPROB_IDS = 128
MAX_SALT_CHARACTERS = 1024
MAX_BIAS = 100.0
# The sampler works in float32. Past these, a value would round to zero or infinity.
_TINY, _HUGE = 1e-30, 1e30
_CUT_MARGIN = 256  # Tokens near the place where a text was cut may differ from the whole text's.


class Admission:
    def __init__(
        self, config: Config, facts: ModelFacts, tokenizer: Tokenizer | None, defaults: Defaults
    ) -> None:
        self.facts, self.defaults = facts, defaults
        self._limits, self._tokenizer = config.limits, tokenizer
        self._seeds = random.Random(config.sampling.seed)
        self._end_ids = [token for token in defaults.end_ids if 0 <= token < facts.output_ids]

    def admit(self, request: Request) -> Job:
        options = request.options
        self._check_size(request)
        if constraint := request.constraint or options.constraint():
            raise RequestError(f"{constraint.field} is not built yet.", param=constraint.field)
        sampling, stops = self._sampling(request), self._stops(options)
        _check_rules(sampling, options.n * len(request.prompts))
        prompts = [self._prompt(prompt, request) for prompt in request.prompts]
        tokens = options.n * sum(map(len, prompts))
        if tokens > max(MAX_REQUEST_TOKENS, self.facts.max_len):
            _too_much(request.prompt_field, tokens, "prompt tokens", MAX_REQUEST_TOKENS)
        if sampling.prompt_logprobs is not None:
            scores = tokens * (sampling.prompt_logprobs + 1)
            if scores > MAX_LOGPROBS:
                _too_much("prompt_logprobs", scores, "prompt logprobs", MAX_LOGPROBS)
        samplings = [
            msgspec.structs.replace(
                sampling,
                max_tokens=min(sampling.max_tokens, self.facts.max_len - len(prompt)),
                seed=self._seed(options),
            )
            for prompt in prompts
        ]
        rules = hashlib.sha256(msgspec.msgpack.encode((sampling, options.seed, options.cache_salt)))
        digests = [
            hashlib.sha256(rules.digest() + array("i", p).tobytes()).digest() for p in prompts
        ]
        quiet = self._end_ids[0] if self._end_ids and not options.ignore_eos else None
        return Job(
            prompts=prompts,
            samplings=samplings,
            digests=digests,
            options=options,
            stops=stops,
            quiet_stop_id=quiet,
        )

    def tokenizer(self, field: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                f"{field} needs a tokenizer, and the server runs with --skip-tokenizer-init.",
                param=field,
            )
        return self._tokenizer

    def _check_size(self, request: Request) -> None:
        options, field = request.options, request.prompt_field
        if not request.prompts:
            raise RequestError(f"{field} is empty.", param=field)
        checks.at_most(field, request.prompts, self._limits.prompts, "prompts")
        checks.within("n", options.n, 1, self._limits.choices)
        if (choices := options.n * len(request.prompts)) > self._limits.choices:
            _too_much("n", choices, "choices", self._limits.choices)
        checks.within("priority", options.priority, *checks.INT64)
        if options.seed is not None:
            checks.within("seed", options.seed, *checks.INT64)
        if (
            options.cache_salt is not None
            and not 0 < len(options.cache_salt) <= MAX_SALT_CHARACTERS
        ):
            raise RequestError(
                f"cache_salt must have 1 to {MAX_SALT_CHARACTERS} characters.", param="cache_salt"
            )
        if options.truncate_prompt_tokens not in (None, -1):
            kept = options.truncate_prompt_tokens or 0
            checks.within("truncate_prompt_tokens", kept, 1, self.facts.max_len)

    def _sampling(self, request: Request) -> Sampling:
        options, vocab = request.options, self.facts.output_ids
        given = {name: getattr(options, name) for name in Knobs.__struct_fields__}
        given = {name: value for name, value in given.items() if value is not None}
        knobs = msgspec.structs.replace(self.defaults.knobs, **given)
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
        sampling = Sampling(
            max_tokens=max_tokens,
            min_tokens=options.min_tokens,
            temperature=knobs.temperature and max(knobs.temperature, _TINY),
            top_k=knobs.top_k if 0 < knobs.top_k < vocab else 0,
            top_p=max(knobs.top_p, _TINY),
            min_p=knobs.min_p,
            repetition_penalty=min(max(knobs.repetition_penalty, _TINY), _HUGE),
            frequency_penalty=knobs.frequency_penalty,
            presence_penalty=knobs.presence_penalty,
            stop_ids=frozenset(options.stop_token_ids + self._end_ids * (not options.ignore_eos)),
            allowed_ids=self._allowed(options),
            bias=self._bias(options),
            bad_words=self._bad_words(options),
            logprobs=self._alternatives(request.logprobs_field, request.logprobs),
            logprob_ids=tuple(dict.fromkeys(options.logprob_token_ids)),
            prompt_logprobs=self._alternatives("prompt_logprobs", options.prompt_logprobs),
        )
        self._check_some_token_is_left(sampling)
        return sampling

    def _max_tokens(self, request: Request) -> int:
        wanted, field = request.options.max_tokens, request.max_tokens_field
        if wanted is None:
            wanted = self.defaults.max_tokens or self.facts.max_len
        elif wanted > self.facts.max_len:
            self._too_long(field, f"{field} is {checks.shown(wanted)}")
        checks.within(field, wanted, 0 if request.may_only_score else 1)
        return min(wanted, self.defaults.max_tokens_cap or wanted)

    def _alternatives(self, field: str, count: int | None) -> int | None:
        if count is None:
            return None
        vocab, limit = self.facts.output_ids, self._limits.logprobs
        count = vocab if count == -1 else count
        checks.within(field, count, 0, vocab if limit == -1 else limit)
        return count

    def _allowed(self, options: Options) -> tuple[int, ...]:
        if options.allowed_token_ids == []:
            raise RequestError("allowed_token_ids is empty.", param="allowed_token_ids")
        allowed = set(options.allowed_token_ids or ())
        checks.token_ids("allowed_token_ids", allowed, self.facts.output_ids)
        return tuple(allowed)

    def _bias(self, options: Options) -> tuple[tuple[int, float], ...]:
        checks.at_most("logit_bias", options.logit_bias, self.facts.output_ids)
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
        checks.token_ids("logit_bias", bias, self.facts.output_ids)
        return tuple(bias.items())

    def _bad_words(self, options: Options) -> tuple[tuple[int, ...], ...]:
        words: set[tuple[int, ...]] = set()
        for word in self._words("bad_words", options.bad_words, self._limits.bad_words):
            # At the start of a text and after a space, a word has different tokens.
            for spelling in (word.lstrip() or word, f" {word.lstrip()}" if word.strip() else word):
                ids = self.tokenizer("bad_words").encode(spelling, special=False)
                checks.token_ids("bad_words", ids, self.facts.output_ids)
                words.add(tuple(ids))
        return tuple(words - {()})

    def _stops(self, options: Options) -> list[str]:
        stops = [options.stop] if isinstance(options.stop, str) else options.stop
        return self._words("stop", stops, self._limits.stop_strings)

    def _words(self, field: str, words: list[str], limit: int) -> list[str]:
        checks.at_most(field, words, limit)
        for word in words:
            self.tokenizer(field)
            if not 0 < len(word) <= MAX_WORD_CHARACTERS:
                raise RequestError(
                    f"Each string in {field} must have 1 to {MAX_WORD_CHARACTERS:,} characters.",
                    param=field,
                )
        return words

    def _check_some_token_is_left(self, sampling: Sampling) -> None:
        banned = {word[0] for word in sampling.bad_words if len(word) == 1}
        banned |= sampling.stop_ids if sampling.min_tokens else set()
        if banned.issuperset(sampling.allowed_ids or range(self.facts.output_ids)):
            raise RequestError(
                "allowed_token_ids, bad_words and min_tokens together leave no token to choose.",
                param="allowed_token_ids" if sampling.allowed_ids else "min_tokens",
            )

    def _prompt(self, prompt: Prompt, request: Request) -> list[int]:
        options, field, max_len = request.options, request.prompt_field, self.facts.max_len
        room = max_len - (options.max_tokens != 0)
        kept = options.truncate_prompt_tokens
        kept = room if kept == -1 else kept
        if isinstance(prompt, str):
            prompt = self._encode(prompt, request, kept)
        checks.token_ids(field, prompt, self.facts.input_ids)
        if kept:
            prompt = prompt[-kept:] if options.truncation_side == "left" else prompt[:kept]
        if not prompt:
            raise RequestError(f"{field} has no tokens.", param=field)
        if len(prompt) > room:
            self._too_long(field, f"the prompt has {len(prompt)} tokens, which leaves no room")
        return prompt

    def _encode(self, text: str, request: Request, kept: int | None) -> list[int]:
        field, max_len = request.prompt_field, self.facts.max_len
        tokenizer = self.tokenizer(field)
        from_end = kept and request.options.truncation_side == "left"
        limit = max(MAX_TEXT_CHARACTERS, 8 * max_len)
        # A growing part of the text, so that the work follows the context and not the body.
        size = 4 * max_len + _CUT_MARGIN
        while True:
            part = text[-size:] if from_end else text[:size]
            checks.at_most(field, part, limit, "characters or more")
            ids = tokenizer.encode(part, special=request.add_special_tokens)
            if size >= len(text):
                return ids
            if len(ids) > max_len + _CUT_MARGIN:
                if not kept:
                    self._too_long(field, f"the prompt has {len(text):,} characters")
                return ids
            size *= 2

    def _seed(self, options: Options) -> int:
        if options.seed is None or options.seed == -1:
            return self._seeds.getrandbits(64)
        return options.seed % 2**64

    def _too_long(self, field: str, fact: str) -> NoReturn:
        # Clients look for these words, to know that they should shorten the conversation.
        raise RequestError(
            f"This model's maximum context length is {self.facts.max_len} tokens, but {fact}.",
            f"Send a shorter {field}." if field == "prompt" else f"Reduce {field}.",
            param=field,
        )


def _check_rules(sampling: Sampling, choices: int) -> None:
    """Each choice carries its own copy to the replica."""
    sizes = {
        "logit_bias": len(sampling.bias),
        "allowed_token_ids": len(sampling.allowed_ids),
        "stop_token_ids": len(sampling.stop_ids),
        "bad_words": sum(map(len, sampling.bad_words)),
    }
    if choices > 1 and (entries := choices * sum(sizes.values())) > MAX_RULE_ENTRIES:
        field = max(sizes, key=sizes.__getitem__)
        _too_much(field, entries, "token rules, over its choices,", MAX_RULE_ENTRIES)


def _too_much(field: str, count: int, what: str, limit: int) -> NoReturn:
    raise RequestError(
        f"The request asks for {count:,} {what} in all, and the limit is {limit:,}.",
        f"Split it, or reduce {field}.",
        param=field,
    )
