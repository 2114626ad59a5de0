"""Prompts made of random tokens: the random and prefix_repetition data sets."""

import math

import numpy as np

from stoker.bench.options import PrefixData, RandomData
from stoker.bench.reply import Prompt
from stoker.errors import UsageError
from stoker.text.tokenizer import Tokenizer

FITTING_ROUNDS = 12


class _Writer:
    """Turns ids into text of the same number of tokens."""

    def __init__(self, tokenizer: Tokenizer, seed: int) -> None:
        self.tokenizer = tokenizer
        self.rng = np.random.default_rng(seed)
        self.ordinary = np.setdiff1d(np.arange(tokenizer.size), list(tokenizer.special_ids))
        self.added = len(tokenizer.encode("", special=True))

    def draw(self, count: int) -> list[int]:
        ids: list[int] = self.ordinary[self.rng.integers(len(self.ordinary), size=count)].tolist()
        return ids

    def fit(self, ids: list[int]) -> tuple[str, list[int]]:
        """Random ids seldom survive decoding and encoding, so trim or pad until they do."""
        wanted = len(ids)
        for _ in range(FITTING_ROUNDS):
            text = self.tokenizer.decode(ids[:wanted] + self.draw(max(0, wanted - len(ids))))
            ids = self.tokenizer.encode(text, special=False)
            if len(ids) == wanted:
                break
        return text, ids

    def prefix(self, length: int) -> list[int]:
        return self.fit(self.draw(length))[1]

    def prompt(self, ids: list[int], max_tokens: int) -> Prompt:
        text, ids = self.fit(ids)
        return Prompt(text, self.added + len(ids), max_tokens)


def random_prompts(data: RandomData, tokenizer: Tokenizer, count: int, seed: int) -> list[Prompt]:
    writer = _Writer(tokenizer, seed)
    shortest, longest = _bounds(max(0, data.input_len - writer.added), data.input_ratio)
    if data.prefix_len + shortest < 1:
        raise UsageError(
            f"An input length of {data.input_len} can leave a prompt empty: the tokenizer adds "
            f"{writer.added} of the tokens, and the range ratio is {data.input_ratio:g}.",
            "Raise --random-input-len.",
        )
    fewest, most = _bounds(data.output_len, data.output_ratio)
    # Drawn in vLLM's order, so that a seed gives the same lengths in both.
    input_lens = writer.rng.integers(shortest, longest + 1, size=count).tolist()
    output_lens = writer.rng.integers(max(1, fewest), most + 1, size=count).tolist()
    starts = (writer.rng.integers(tokenizer.size, size=count) + np.arange(count)).tolist()
    prefix = writer.prefix(data.prefix_len)
    prompts = []
    for start, input_len, output_len in zip(starts, input_lens, output_lens, strict=True):
        body = writer.ordinary[np.arange(start, start + input_len) % len(writer.ordinary)]
        prompts.append(writer.prompt(prefix + body.tolist(), output_len))
    return prompts


def prefix_prompts(data: PrefixData, tokenizer: Tokenizer, count: int, seed: int) -> list[Prompt]:
    writer = _Writer(tokenizer, seed)
    prefixes = [writer.prefix(data.prefix_len) for _ in range(data.prefixes)]
    owners = np.arange(count) * data.prefixes // count
    if data.shuffle:
        writer.rng.shuffle(owners)
    return [
        writer.prompt(prefixes[owner] + writer.draw(data.suffix_len), data.output_len)
        for owner in owners
    ]


def _bounds(middle: int, ratio: float) -> tuple[int, int]:
    return math.floor(middle * (1 - ratio)), math.ceil(middle * (1 + ratio))
