"""Builds the prompts of a completion that has a `suffix`, for fill-in-the-middle."""

from collections.abc import Callable

from msgspec import structs

from stoker.engine.request import GenerationRequest, Prompt
from stoker.engine.truncation import tokenizer_affixes
from stoker.errors import RequestError
from stoker.text.fim import FimTokens
from stoker.text.tokenizer import Tokenizer

# Tokenizes a text with bounded work, given its request and the length to which it will be cut.
Encoder = Callable[[str, GenerationRequest, int | None], list[int]]

# Takes the space that SentencePiece puts before a text, and merges with nothing that follows.
_SPACE_TAKER = "\u263a"
_SUFFIX_SHARE = 4  # A truncated prompt gives the suffix a quarter, or what the prefix leaves.


def with_fim_stops(
    request: GenerationRequest, tokens: FimTokens | None, vocab_size: int
) -> GenerationRequest:
    """The request with the tokens that end a middle as stop tokens, unless it ignores EOS."""
    fields = request.sampling_fields
    if tokens is None or fields.ignore_eos:
        return request
    stop_ids = fields.stop_token_ids + [token for token in tokens.stop_ids if token < vocab_size]
    return structs.replace(
        request, sampling_fields=structs.replace(fields, stop_token_ids=stop_ids)
    )


class FimPromptBuilder:
    """Joins each of a request's prompts with its suffix, which is tokenized once."""

    def __init__(
        self,
        request: GenerationRequest,
        tokenizer: Tokenizer,
        tokens: FimTokens | None,
        encode: Encoder,
        truncate_to: int | None,
    ) -> None:
        if tokens is None:
            raise RequestError(
                "suffix needs a model trained for fill-in-the-middle, and this model's tokenizer "
                "has no tokens for it, such as <|fim_prefix|>.",
                "Leave suffix out, or serve a code model.",
                param="suffix",
            )
        fields = request.sampling_fields
        if truncate_to and fields.truncation_side == "right":
            raise RequestError(
                'truncation_side "right" does not work with suffix, where truncation keeps the '
                "text nearest to the middle.",
                param="truncation_side",
            )
        self._tokenizer = tokenizer
        self._tokens = tokens
        self._encode = encode
        self._truncate_to = truncate_to
        self._request = structs.replace(request, add_special_tokens=False)
        prefix = tokenizer_affixes(tokenizer).prefix
        self._bos_ids = list(prefix) if request.add_special_tokens else []
        num_fixed = len(self._bos_ids) + tokens.num_markers
        if truncate_to and truncate_to < num_fixed:
            raise RequestError(
                f"With suffix, truncate_prompt_tokens must be at least {num_fixed}.",
                param="truncate_prompt_tokens",
            )
        self._max_text_tokens = truncate_to - num_fixed if truncate_to else None
        suffix_request = structs.replace(
            self._request,
            prompt_field="suffix",
            sampling_fields=structs.replace(fields, truncation_side="right"),
        )
        self._suffix_ids = self._encode_without_space(request.suffix or "", suffix_request)

    def build(self, prompt: Prompt) -> list[int]:
        """The token ids that ask for the text between this prompt and the suffix."""
        bos_ids = self._bos_ids
        if not isinstance(prompt, str):
            assert isinstance(prompt, list)
            prefix = prompt[len(bos_ids) :] if prompt[: len(bos_ids)] == bos_ids else prompt
        elif self._tokens.format.keeps_prefix_space:
            prefix = self._encode(prompt, self._request, self._truncate_to)
        else:
            prefix = self._encode_without_space(prompt, self._request)
        suffix = self._suffix_ids
        if (limit := self._max_text_tokens) is not None:
            suffix = suffix[: max(limit // _SUFFIX_SHARE, limit - len(prefix))]
            prefix = prefix[max(len(prefix) + len(suffix) - limit, 0) :]
        return bos_ids + self._tokens.join(prefix, suffix)

    def _encode_without_space(self, text: str, request: GenerationRequest) -> list[int]:
        taker_ids = self._tokenizer.encode(_SPACE_TAKER, special=False)
        if not b"".join(map(self._tokenizer.token_bytes, taker_ids)).startswith(b" "):
            return self._encode(text, request, self._truncate_to)
        return self._encode(_SPACE_TAKER + text, request, self._truncate_to)[len(taker_ids) :]
