"""Logprobs in the three shapes that the protocols give them."""

from collections.abc import Sequence

from stoker.api.wire import Json
from stoker.messages import Logprobs
from stoker.text.tokenizer import Tokenizer

FLOOR = -9999.0  # JSON has no infinity.

Scored = tuple[int, Logprobs | None]


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool) -> None:
        self._tokenizer, self._as_ids = tokenizer, as_ids

    def completion(self, scored: Sequence[Scored], offsets: list[int]) -> Json:
        return {
            "text_offset": offsets,
            "token_logprobs": [score and max(score.value, FLOOR) for _, score in scored],
            "tokens": [self._text(token) for token, _ in scored],
            "top_logprobs": [score and self._by_text(token, score) for token, score in scored],
        }

    def chat(self, scored: Sequence[Scored], named: bool) -> Json:
        def entry(token: int, value: float) -> Json:
            piece = self._tokenizer.piece(token) if self._tokenizer else b""
            return {"token": self._text(token), "logprob": max(value, FLOOR), "bytes": list(piece)}

        def alternatives(token: int, score: Logprobs) -> list[Json]:
            # As in vLLM, the sampled token comes first, and displaces the last if it must.
            values = {token: score.value} | dict(zip(score.ids, score.values, strict=True))
            return [entry(*pair) for pair in values.items()][: len(score.ids) + named]

        content = [
            entry(token, score.value) | {"top_logprobs": alternatives(token, score)}
            for token, score in scored
            if score
        ]
        return {"content": content}

    def prompt(self, prompt: Sequence[int], scores: Sequence[Logprobs]) -> list[Json | None]:
        def entry(token: int, value: float, rank: int) -> tuple[str, Json]:
            text = self._text(token) if self._tokenizer else None
            return str(token), {"logprob": max(value, FLOOR), "rank": rank, "decoded_token": text}

        def position(token: int, score: Logprobs) -> Json:
            others = map(entry, score.ids, score.values, range(1, len(score.ids) + 1))
            return dict([entry(token, score.value, score.rank), *others])

        return [None, *map(position, prompt[1:], scores)]

    def _by_text(self, token: int, score: Logprobs) -> dict[str, float]:
        top = {self._text(token): max(score.value, FLOOR)}
        for other, value in zip(score.ids, score.values, strict=True):
            top.setdefault(self._text(other), max(value, FLOOR))  # Fragments all look alike.
        return top

    def _text(self, token: int) -> str:
        if self._as_ids or self._tokenizer is None:
            return f"token_id:{token}"
        return self._tokenizer.piece(token).decode(errors="replace")
