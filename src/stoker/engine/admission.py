"""The one place where a request is checked. What passes cannot harm a replica.

Limits come before any work that grows with the value. Tokenizing is slow, so call this off the
event loop.
"""

import hashlib
import json
from array import array
from typing import NoReturn

import msgspec

from stoker.config import Config
from stoker.engine import checks
from stoker.engine.defaults import Defaults
from stoker.engine.guidance import Guider
from stoker.engine.request import Job, Options, Prompt, Request
from stoker.engine.rules import Rules
from stoker.engine.seeds import Seeds
from stoker.engine.tenant import current_tenant
from stoker.engine.truncation import Affixes, kept_tokens, truncate
from stoker.errors import RequestError
from stoker.media.prompt import Illustrated
from stoker.messages import ModelFacts, Picture, Sampling
from stoker.text.tokenizer import Tokenizer

MAX_REQUEST_TOKENS = 4_000_000  # Prompt tokens times n.
MAX_LOGPROBS = 1_000_000  # Held for one reply: tokens times n times the alternatives.
MAX_RULE_ENTRIES = 1_000_000  # Choices times the ids in biases, masks and stops.
MAX_GRAMMAR_COPIES = 32_000_000  # Choices times the bytes of a grammar.
MAX_TEXT_CHARACTERS = 4_000_000  # Tokenizing takes a hundred times a text's size in memory.
MAX_SALT_CHARACTERS = 1024
MAX_SEED = 2**64 - 1  # Seeds are unsigned inside, and are logged so.
_CUT_MARGIN = 256  # Tokens near the place where a text was cut may differ from the whole text's.


class Admission:
    def __init__(
        self,
        config: Config,
        facts: ModelFacts,
        tokenizer: Tokenizer | None,
        defaults: Defaults,
        seeds: Seeds,
    ) -> None:
        self.facts, self.defaults = facts, defaults
        self._limits, self._tokenizer = config.limits, tokenizer
        self._seeds = seeds
        self._rules = Rules(config, facts, tokenizer, defaults)
        self.guider = Guider(config.grammar, tokenizer, self._rules.end_ids)
        self._cache_resets = 0

    def reset_prefix_cache(self) -> None:
        """New salts put every cached block out of reach, and they are evicted in time."""
        self._cache_resets += 1

    def admit(self, request: Request) -> Job:
        options = request.options
        self._check_size(request)
        constraint = request.constraint or options.constraint()
        guidance = self.guider.guidance(request, constraint)
        sampling, stops = self._rules.sampling(request, guidance), self._rules.stops(options)
        check_copies(sampling, options.n * len(request.prompts))
        placed, tokens = [], 0
        for prompt in request.prompts:
            placed.append(self._prompt(prompt, request))
            tokens += options.n * len(placed[-1][0])
            if tokens > max(MAX_REQUEST_TOKENS, self.facts.max_len):
                _too_much(request.prompt_field, tokens, "prompt tokens or more", MAX_REQUEST_TOKENS)
        prompts = [ids for ids, _ in placed]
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
        asked = (sampling, options.seed, options.cache_salt, current_tenant.get())
        rules = hashlib.sha256(msgspec.msgpack.encode(asked))
        digests = [_digest(rules.digest(), *each) for each in placed]
        if guidance and constraint:
            self.guider.check(guidance, constraint.field)
        quiet = next(
            (token for token in self._rules.end_ids[:1] if token in sampling.stop_ids), None
        )
        return Job(
            prompts=prompts,
            samplings=samplings,
            digests=digests,
            pictures=[pictures for _, pictures in placed],
            options=options,
            salt=self._salt(options),
            stops=stops,
            stops_apply=constraint is None or constraint.is_fixed_text,
            quiet_stop_id=quiet,
            constraint_field=constraint.field if constraint else None,
        )

    def tokenizer(self, field: str) -> Tokenizer:
        return checks.has_tokenizer(field, self._tokenizer)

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
            checks.within("seed", options.seed, checks.INT64[0], MAX_SEED)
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

    def _prompt(self, prompt: Prompt, request: Request) -> tuple[list[int], list[Picture]]:
        options, field, max_len = request.options, request.prompt_field, self.facts.max_len
        room = max_len - (options.max_tokens != 0)
        kept = options.truncate_prompt_tokens
        kept = room if kept == -1 else kept
        pictures: list[Picture] = []
        text = prompt.text if isinstance(prompt, Illustrated) else prompt
        if isinstance(prompt, Illustrated):
            prompt, pictures = prompt.place(self._encode(prompt.text, request, kept, whole=True))
        elif isinstance(prompt, str):
            prompt = self._encode(prompt, request, kept)
        checks.token_ids(field, prompt, self.facts.input_ids)
        if kept and len(prompt) > kept:
            affixes = Affixes()  # Token ids are cut as they were given.
            if isinstance(text, str):
                affixes = kept_tokens(self.tokenizer(field), text, request.add_special_tokens)
            prompt, pictures = truncate(prompt, pictures, kept, options.truncation_side, affixes)
        if not prompt:
            raise RequestError(f"{field} has no tokens.", param=field)
        if len(prompt) > room:
            checks.prompt_too_long(field, max_len, len(prompt))
        return prompt, pictures

    def _encode(
        self, text: str, request: Request, kept: int | None, whole: bool = False
    ) -> list[int]:
        field, max_len = request.prompt_field, self.facts.max_len
        tokenizer = self.tokenizer(field)
        limit, enough = max(MAX_TEXT_CHARACTERS, 8 * max_len), max_len + _CUT_MARGIN
        special = request.add_special_tokens
        # Only as much of a long text as fills the context, so that work does not follow the body.
        if len(text) > 4 * max_len + _CUT_MARGIN and not (whole and kept):
            if kept and request.options.truncation_side == "left":
                text = tokenizer.tail(text[-limit - 1 :], enough)
            else:
                ids: list[int] = []
                for part in tokenizer.encode_in_parts(text[:limit], special=special):
                    ids += part
                    if len(ids) > enough:
                        if not kept:
                            checks.prompt_too_long(field, max_len, len(ids), at_least=True)
                        return ids
                if len(text) <= limit:
                    return ids
        checks.at_most(field, text, limit, "characters or more")
        return tokenizer.encode(text, special=special)

    def _salt(self, options: Options) -> str | None:
        """The parts stay apart, so no `cache_salt` can spell another tenant's or an earlier one."""
        parts = [current_tenant.get(), self._cache_resets, options.cache_salt]
        return json.dumps(parts) if any(parts) else None

    def _seed(self, options: Options) -> int:
        if options.seed is None or options.seed == -1:
            return self._seeds.draw()
        return options.seed % 2**64


def _digest(rules: bytes, prompt: list[int], pictures: list[Picture]) -> bytes:
    seen = b"".join(picture.digest for picture in pictures)
    return hashlib.sha256(rules + array("i", prompt).tobytes() + seen).digest()


def check_copies(sampling: Sampling, choices: int) -> None:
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
    grammar = sampling.guidance.grammar if sampling.guidance else None
    if grammar and (size := choices * len(grammar.text.encode())) > MAX_GRAMMAR_COPIES:
        _too_much("n", size, "bytes of grammar, over its choices,", MAX_GRAMMAR_COPIES)


def _too_much(field: str, count: int, what: str, limit: int) -> NoReturn:
    raise RequestError(
        f"The request asks for {count:,} {what} in all, and the limit is {limit:,}.",
        f"Split it, or reduce {field}.",
        param=field,
    )
