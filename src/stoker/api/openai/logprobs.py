"""Formats logprobs for completions, for chat completions and for `prompt_logprobs`."""

from collections.abc import Sequence

from stoker.api.wire import Json
from stoker.ipc.engine_messages import Logprobs
from stoker.text.tokenizer import Tokenizer

MIN_LOGPROB = -9999.0  # JSON has no infinity.

TokenLogprobs = tuple[int, Logprobs | None]  # A token id and its logprobs.


class LogprobWriter:
    """Formats logprobs, naming each token by its text or, with `as_ids`, as `token_id:N`."""

    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids

    def format_completion(self, tokens: Sequence[TokenLogprobs], offsets: list[int]) -> Json:
        """Format a completion's `logprobs`. `offsets` are the tokens' places in its text."""
        return {
            "text_offset": offsets,
            "token_logprobs": [
                max(logprobs.logprob, MIN_LOGPROB) if logprobs else None for _, logprobs in tokens
            ],
            "tokens": [self._token_text(token) for token, _ in tokens],
            "top_logprobs": [
                self._top_by_text(token, logprobs) if logprobs else None
                for token, logprobs in tokens
            ],
        }

    def format_chat(self, tokens: Sequence[TokenLogprobs], has_requested_ids: bool) -> Json:
        """Format a chat choice's `logprobs`. Ids from `logprob_token_ids` are never displaced."""

        def entry(token: int, value: float) -> Json:
            piece = self._tokenizer.token_bytes(token) if self._tokenizer else b""
            return {
                "token": self._token_text(token),
                "logprob": max(value, MIN_LOGPROB),
                "bytes": list(piece),
            }

        def alternatives(token: int, logprobs: Logprobs) -> list[Json]:
            # As in vLLM, the sampled token comes first, and displaces the last if it must.
            values = {token: logprobs.logprob} | dict(
                zip(logprobs.top_token_ids, logprobs.top_logprobs, strict=True)
            )
            count = (
                len(logprobs.top_token_ids) + 1
                if has_requested_ids
                else len(logprobs.top_token_ids)
            )
            return [entry(*pair) for pair in values.items()][:count]

        content = [
            entry(token, logprobs.logprob) | {"top_logprobs": alternatives(token, logprobs)}
            for token, logprobs in tokens
            if logprobs
        ]
        return {"content": content}

    def format_prompt(
        self, prompt: Sequence[int], prompt_logprobs: Sequence[Logprobs]
    ) -> list[Json | None]:
        """Format `prompt_logprobs`, in which the first token has none."""

        def entry(token: int, value: float, rank: int) -> tuple[str, Json]:
            text = self._token_text(token) if self._tokenizer else None
            return str(token), {
                "logprob": max(value, MIN_LOGPROB),
                "rank": rank,
                "decoded_token": text,
            }

        def position(token: int, logprobs: Logprobs) -> Json:
            others = map(
                entry,
                logprobs.top_token_ids,
                logprobs.top_logprobs,
                range(1, len(logprobs.top_token_ids) + 1),
            )
            return dict([entry(token, logprobs.logprob, logprobs.rank), *others])

        return [None, *map(position, prompt[1:], prompt_logprobs)]

    def _top_by_text(self, token: int, logprobs: Logprobs) -> dict[str, float]:
        top = {self._token_text(token): max(logprobs.logprob, MIN_LOGPROB)}
        for other, value in zip(logprobs.top_token_ids, logprobs.top_logprobs, strict=True):
            # Tokens that are part of a character all decode to U+FFFD. The first one is kept.
            top.setdefault(self._token_text(other), max(value, MIN_LOGPROB))
        return top

    def _token_text(self, token: int) -> str:
        if self._as_ids or self._tokenizer is None:
            return f"token_id:{token}"
        return self._tokenizer.token_text(token)
