"""Checks and tokenizes a request. Nothing that passes here can harm a worker."""

import hashlib
import json
import random
from array import array
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, NoReturn

import msgspec

from stoker import checks
from stoker.config import Config
from stoker.engine.fim import FimPromptBuilder, with_fim_stops
from stoker.engine.generation_config import GenerationDefaults
from stoker.engine.kv_transfer.resolver import KVTransferResolver
from stoker.engine.request import (
    Constraint,
    GenerationRequest,
    ProcessedRequest,
    Prompt,
    SamplingFields,
    TextOptions,
)
from stoker.engine.sampling import SamplingResolver
from stoker.engine.structured_output import StructuredOutputResolver
from stoker.engine.tenant import current_tenant
from stoker.engine.truncation import Affixes, affixes_to_keep, truncate
from stoker.errors import RequestError
from stoker.ipc.engine_messages import MultiModalItem, ResolvedSampling
from stoker.ipc.model_info import ModelInfo
from stoker.multimodal.inputs import MultiModalPrompt
from stoker.text.fim import find_fim_tokens
from stoker.text.tokenizer import Tokenizer

MAX_REQUEST_TOKENS = 4_000_000  # Prompt tokens times n.
MAX_LOGPROBS = 1_000_000  # Held for one reply: tokens times n times the top logprobs of each.
MAX_TOKEN_RULES = 1_000_000  # Choices times the ids in logit biases, masks and stop lists.
MAX_GRAMMAR_BYTES = 32_000_000  # Choices times the bytes of a grammar.
MAX_TEXT_CHARACTERS = 4_000_000  # Tokenizing takes a hundred times a text's size in memory.
MAX_SALT_CHARACTERS = 1024
MAX_SEED = 2**64 - 1  # Seeds are unsigned inside the engine, and in the log.
_CUT_MARGIN_TOKENS = 256  # Tokens near the place where a text is cut may differ from the uncut's.

# A caller sets this if its request's seeds must not depend on the requests before it.
request_seeds: ContextVar[random.Random] = ContextVar("request_seeds")


class SeedGenerator:
    """Generates the seeds of requests that have none."""

    def __init__(self, seed: int | None, instance_id: int) -> None:
        """`instance_id` identifies the API server, so that no two generate the same seeds."""
        if seed is not None and instance_id:
            self._random = random.Random(f"{seed} {instance_id}")
        else:
            self._random = random.Random(seed)

    def next_seed(self) -> int:
        return request_seeds.get(self._random).getrandbits(64)


class _TokenizedPrompt(NamedTuple):
    """A prompt's token ids, and the images among them."""

    token_ids: list[int]
    mm_items: list[MultiModalItem]


class InputProcessor:
    """Turns a `GenerationRequest` into a `ProcessedRequest`. All checks of a request happen here.

    Each limit is checked before any work that grows with the value. Tokenizing is slow, so call
    `process` off the event loop.
    """

    def __init__(
        self,
        config: Config,
        model_info: ModelInfo,
        tokenizer: Tokenizer | None,
        defaults: GenerationDefaults,
        seeds: SeedGenerator,
        kv_transfer: KVTransferResolver | None = None,
        get_num_cache_resets: Callable[[], int] = lambda: 0,
    ) -> None:
        self.model_info = model_info
        self.defaults = defaults
        self._limits = config.limits
        self._tokenizer = tokenizer
        self._fim_tokens = find_fim_tokens(tokenizer) if tokenizer else None
        self._seeds = seeds
        self._kv_transfer = kv_transfer
        self._sampling = SamplingResolver(config, model_info, tokenizer, defaults)
        self.structured_output = StructuredOutputResolver(
            config.structured_outputs, tokenizer, self._sampling.eos_token_ids
        )
        self._get_num_cache_resets = get_num_cache_resets

    def process(self, request: GenerationRequest) -> ProcessedRequest:
        """Check and tokenize a request, and fill in its defaults, seeds and cache salt."""
        self.require_generation()
        if request.suffix is not None:
            request = with_fim_stops(request, self._fim_tokens, self.model_info.output_vocab_size)
        fields = request.sampling_fields
        self._check_limits(request)
        cache_salt = self.resolve_cache_salt(fields.cache_salt)
        constraint = request.constraint or fields.get_constraint()
        spec = self.structured_output.resolve_structured_output(request, constraint)
        sampling = self._sampling.resolve_sampling(request, spec)
        text_options = self._resolve_text_options(request, sampling, constraint)
        check_total_sampling_size(sampling, fields.n * len(request.prompts))
        prompts = self._tokenize_prompts(request, sampling)
        sampling_per_prompt = [
            msgspec.structs.replace(
                sampling,
                max_tokens=min(
                    sampling.max_tokens, self.model_info.max_model_len - len(prompt.token_ids)
                ),
                seed=self._resolve_seed(fields),
            )
            for prompt in prompts
        ]
        adapter_digest = request.adapter.digest if request.adapter else None
        settings = (sampling, fields.seed, fields.cache_salt, current_tenant.get(), adapter_digest)
        settings_digest = hashlib.sha256(msgspec.msgpack.encode(settings)).digest()
        if spec and constraint:
            self.structured_output.check_grammar(spec, constraint.field)
        processed = ProcessedRequest(
            prompts=[prompt.token_ids for prompt in prompts],
            sampling_per_prompt=sampling_per_prompt,
            digests=[_request_digest(settings_digest, prompt) for prompt in prompts],
            mm_items=[prompt.mm_items for prompt in prompts],
            n=fields.n,
            priority=fields.priority,
            cache_salt=cache_salt,
            text_options=text_options,
            constraint_field=constraint.field if constraint else None,
            find_schema_checks=request.find_schema_checks,
            adapter=request.adapter,
        )
        if fields.kv_transfer_params and self._kv_transfer:
            return self._kv_transfer.resolve(fields.kv_transfer_params, processed)
        return processed

    def require_tokenizer(self, field: str) -> Tokenizer:
        """Return the tokenizer that `field` needs, or raise if the server runs without one."""
        return checks.require_tokenizer(field, self._tokenizer)

    def require_generation(self) -> None:
        """Raise if the model is a pooling model."""
        if pooling := self.model_info.pooling:
            raise RequestError(
                "This is a pooling model, which generates no text.",
                f"Its tasks are {', '.join(pooling.tasks)}.",
            )

    def resolve_cache_salt(self, cache_salt: str | None) -> str | None:
        """Combine the tenant, the number of cache resets and the request's own `cache_salt`.

        JSON keeps the parts distinct, so no `cache_salt` can reach another tenant's blocks, or
        those from before a reset.
        """
        if cache_salt is not None and not 0 < len(cache_salt) <= MAX_SALT_CHARACTERS:
            raise RequestError(
                f"cache_salt must have 1 to {MAX_SALT_CHARACTERS} characters.", param="cache_salt"
            )
        parts = [current_tenant.get(), self._get_num_cache_resets(), cache_salt]
        return json.dumps(parts) if any(parts) else None

    def _check_limits(self, request: GenerationRequest) -> None:
        fields = request.sampling_fields
        field = request.prompt_field
        if not request.prompts:
            raise RequestError(f"{field} is empty.", param=field)
        checks.require_at_most(
            field, request.prompts, self._limits.max_completion_prompts, "prompts"
        )
        checks.require_range("n", fields.n, 1, self._limits.max_n_sequences)
        if (num_choices := fields.n * len(request.prompts)) > self._limits.max_n_sequences:
            raise_over_limit("n", num_choices, "choices", self._limits.max_n_sequences)
        checks.require_range("priority", fields.priority, *checks.INT64_RANGE)
        if fields.seed is not None:
            checks.require_range("seed", fields.seed, checks.INT64_RANGE[0], MAX_SEED)
        truncate_to = fields.truncate_prompt_tokens
        if truncate_to is not None and truncate_to != -1:
            checks.require_range(
                "truncate_prompt_tokens", truncate_to, 1, self.model_info.max_model_len
            )

    def _resolve_text_options(
        self, request: GenerationRequest, sampling: ResolvedSampling, constraint: Constraint | None
    ) -> TextOptions:
        fields = request.sampling_fields
        stop_strings = self._sampling.resolve_stop_strings(fields)
        if constraint and not (constraint.is_fixed_text or request.constraint_allows_free_text):
            stop_strings = []  # One could cut short the match that the constraint promises.
        eos_token_id = next(iter(self._sampling.eos_token_ids), None)
        return TextOptions(
            stop_strings=stop_strings,
            include_stop_str_in_output=fields.include_stop_str_in_output,
            min_tokens=fields.min_tokens,
            reasoning=request.reasoning,
            make_segmenter=request.make_segmenter,
            skip_special_tokens=fields.skip_special_tokens,
            parser_token_ids=request.parser_token_ids,
            eos_token_id=eos_token_id if eos_token_id in sampling.stop_token_ids else None,
        )

    def _tokenize_prompts(
        self, request: GenerationRequest, sampling: ResolvedSampling
    ) -> list[_TokenizedPrompt]:
        """Tokenize each prompt, within the limits on the request's total tokens and logprobs."""
        prompts: list[_TokenizedPrompt] = []
        num_tokens = 0
        for prompt in self._join_with_suffix(request) if request.suffix else request.prompts:
            prompts.append(self._tokenize_prompt(prompt, request))
            num_tokens += request.sampling_fields.n * len(prompts[-1].token_ids)
            if num_tokens > max(MAX_REQUEST_TOKENS, self.model_info.max_model_len):
                raise_over_limit(
                    request.prompt_field, num_tokens, "prompt tokens or more", MAX_REQUEST_TOKENS
                )
        if sampling.prompt_logprobs is not None:
            num_logprobs = num_tokens * (sampling.prompt_logprobs + 1)
            if num_logprobs > MAX_LOGPROBS:
                raise_over_limit("prompt_logprobs", num_logprobs, "prompt logprobs", MAX_LOGPROBS)
        return prompts

    def _join_with_suffix(self, request: GenerationRequest) -> Iterator[Prompt]:
        tokenizer = self.require_tokenizer("suffix")
        _, truncate_to = self._resolve_prompt_limits(request.sampling_fields)
        builder = FimPromptBuilder(request, tokenizer, self._fim_tokens, self._encode, truncate_to)
        return map(builder.build, request.prompts)

    def _resolve_prompt_limits(self, fields: SamplingFields) -> tuple[int, int | None]:
        """The most tokens that a prompt may have, and how many it is truncated to, if it is."""
        max_model_len = self.model_info.max_model_len
        max_prompt_len = max_model_len if fields.max_tokens == 0 else max_model_len - 1
        truncate_to = fields.truncate_prompt_tokens
        return max_prompt_len, max_prompt_len if truncate_to == -1 else truncate_to

    def _tokenize_prompt(self, prompt: Prompt, request: GenerationRequest) -> _TokenizedPrompt:
        """Tokenize one prompt, truncate it if that was asked, and check that it fits."""
        fields = request.sampling_fields
        field = request.prompt_field
        max_model_len = self.model_info.max_model_len
        max_prompt_len, truncate_to = self._resolve_prompt_limits(fields)

        mm_items: list[MultiModalItem] = []
        text = prompt.text if isinstance(prompt, MultiModalPrompt) else prompt
        if isinstance(prompt, MultiModalPrompt):
            text_ids = self._encode(prompt.text, request, truncate_to, has_images=True)
            token_ids, mm_items = prompt.expand_placeholders(text_ids)
        elif isinstance(prompt, str):
            token_ids = self._encode(prompt, request, truncate_to)
        else:
            token_ids = prompt
        checks.require_token_ids(field, token_ids, self.model_info.input_vocab_size)

        if truncate_to and len(token_ids) > truncate_to:
            affixes = Affixes()  # A prompt of token ids is cut as it was given.
            if isinstance(text, str):
                affixes = affixes_to_keep(
                    self.require_tokenizer(field), text, request.add_special_tokens
                )
            token_ids, mm_items = truncate(
                token_ids, mm_items, truncate_to, fields.truncation_side, affixes
            )
        if not token_ids:
            raise RequestError(f"{field} has no tokens.", param=field)
        if len(token_ids) > max_prompt_len:
            checks.raise_prompt_too_long(field, max_model_len, len(token_ids))
        return _TokenizedPrompt(token_ids, mm_items)

    def _encode(
        self,
        text: str,
        request: GenerationRequest,
        truncate_to: int | None,
        has_images: bool = False,
    ) -> list[int]:
        """Tokenize a text, or as much of a long one as fills the context.

        So the work is bounded by the context and not by the body. A text with images is tokenized
        whole if it is to be truncated, because every image must first be placed.
        """
        field = request.prompt_field
        max_model_len = self.model_info.max_model_len
        tokenizer = self.require_tokenizer(field)
        max_characters = max(MAX_TEXT_CHARACTERS, 8 * max_model_len)
        enough_tokens = max_model_len + _CUT_MARGIN_TOKENS
        add_special = request.add_special_tokens
        is_long = len(text) > 4 * max_model_len + _CUT_MARGIN_TOKENS
        if is_long and not (has_images and truncate_to):
            if truncate_to and request.sampling_fields.truncation_side == "left":
                text = tokenizer.tail(text[-max_characters - 1 :], enough_tokens)
            else:
                ids: list[int] = []
                for part in tokenizer.encode_in_parts(text[:max_characters], special=add_special):
                    ids += part
                    if len(ids) > enough_tokens:
                        if not truncate_to:
                            checks.raise_prompt_too_long(
                                field, max_model_len, len(ids), at_least=True
                            )
                        return ids
                if len(text) <= max_characters:
                    return ids
        checks.require_at_most(field, text, max_characters, "characters or more")
        return tokenizer.encode(text, special=add_special)

    def _resolve_seed(self, fields: SamplingFields) -> int:
        if fields.seed is None or fields.seed == -1:
            return self._seeds.next_seed()
        return fields.seed % 2**64


def _request_digest(settings_digest: bytes, prompt: _TokenizedPrompt) -> bytes:
    token_bytes = array("i", prompt.token_ids).tobytes()
    image_digests = b"".join(item.digest for item in prompt.mm_items)
    return hashlib.sha256(settings_digest + token_bytes + image_digests).digest()


def check_total_sampling_size(sampling: ResolvedSampling, num_choices: int) -> None:
    """Limit a request's token lists and grammar, of which the worker holds a copy per choice."""
    sizes = {
        "logit_bias": len(sampling.logit_bias),
        "allowed_token_ids": len(sampling.allowed_token_ids),
        "stop_token_ids": len(sampling.stop_token_ids),
        "bad_words": sum(map(len, sampling.bad_words_token_ids)),
    }
    num_rules = num_choices * sum(sizes.values())
    if num_choices > 1 and num_rules > MAX_TOKEN_RULES:
        largest_field = max(sizes, key=sizes.__getitem__)
        raise_over_limit(
            largest_field, num_rules, "token rules, over its choices,", MAX_TOKEN_RULES
        )
    grammar = sampling.structured_output.grammar if sampling.structured_output else None
    if grammar and (num_bytes := num_choices * len(grammar.text.encode())) > MAX_GRAMMAR_BYTES:
        raise_over_limit("n", num_bytes, "bytes of grammar, over its choices,", MAX_GRAMMAR_BYTES)


def raise_over_limit(field: str, count: int, noun: str, limit: int) -> NoReturn:
    raise RequestError(
        f"The request asks for {count:,} {noun} in all, and the limit is {limit:,}.",
        f"Split it, or reduce {field}.",
        param=field,
    )
