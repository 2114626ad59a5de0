"""Samples requests made of random tokens: `random`, `random-rerank` and `prefix_repetition`."""

import math
from collections.abc import Sequence

import numpy as np

from stoker.bench.config import PrefixRepetitionDataset, RandomDataset, RerankDataset
from stoker.bench.request import SampleRequest
from stoker.errors import UsageError
from stoker.text.tokenizer import Tokenizer

MAX_FITTING_ROUNDS = 12


class _PromptGenerator:
    """Makes prompts of an exact number of tokens from random token ids."""

    def __init__(self, tokenizer: Tokenizer, seed: int) -> None:
        self.tokenizer = tokenizer
        self.rng = np.random.default_rng(seed)
        self.ordinary_ids = np.setdiff1d(
            np.arange(tokenizer.vocab_size), list(tokenizer.special_ids)
        )
        self.num_added_tokens = len(tokenizer.encode("", special=True))

    def random_ids(self, count: int) -> list[int]:
        ids: list[int] = self.ordinary_ids[
            self.rng.integers(len(self.ordinary_ids), size=count)
        ].tolist()
        return ids

    def fit(self, ids: list[int]) -> tuple[str, list[int]]:
        """Return text of about these ids, and its own ids, which are as many.

        Random ids seldom survive decoding and encoding, so they are trimmed or padded until the
        count does.
        """
        wanted = len(ids)
        for _ in range(MAX_FITTING_ROUNDS):
            text = self.tokenizer.decode(ids[:wanted] + self.random_ids(max(0, wanted - len(ids))))
            ids = self.tokenizer.encode(text, special=False)
            if len(ids) == wanted:
                break
        return text, ids

    def make_prefix(self, length: int) -> list[int]:
        return self.fit(self.random_ids(length))[1]

    def make_request(self, ids: list[int], max_tokens: int) -> SampleRequest:
        text, ids = self.fit(ids)
        return SampleRequest(text, self.num_added_tokens + len(ids), max_tokens)


def sample_random(
    dataset: RandomDataset, tokenizer: Tokenizer, count: int, seed: int
) -> list[SampleRequest]:
    """Return `count` prompts of the `random` dataset, in requests of its batch size."""
    generator = _PromptGenerator(tokenizer, seed)
    shortest, longest = _length_range(
        max(0, dataset.input_len - generator.num_added_tokens), dataset.input_range_ratio
    )
    if dataset.prefix_len + shortest < 1:
        raise UsageError(
            f"An input length of {dataset.input_len} can leave a prompt empty: the tokenizer adds "
            f"{generator.num_added_tokens} of the tokens, and the range ratio is "
            f"{dataset.input_range_ratio:g}.",
            "Raise --random-input-len.",
        )
    fewest, most = _length_range(dataset.output_len, dataset.output_range_ratio)
    # Drawn in vLLM's order, so that a seed gives the same lengths in both.
    input_lens = generator.rng.integers(shortest, longest + 1, size=count).tolist()
    output_lens = generator.rng.integers(max(1, fewest), most + 1, size=count).tolist()
    starts = (generator.rng.integers(tokenizer.vocab_size, size=count) + np.arange(count)).tolist()
    prefix = generator.make_prefix(dataset.prefix_len)
    requests = []
    for start, input_len, output_len in zip(starts, input_lens, output_lens, strict=True):
        body = generator.ordinary_ids[
            np.arange(start, start + input_len) % len(generator.ordinary_ids)
        ]
        requests.append(generator.make_request(prefix + body.tolist(), output_len))
    if dataset.batch_size > 1:
        return _batch(requests, dataset.batch_size)
    return requests


def sample_rerank(
    dataset: RerankDataset, tokenizer: Tokenizer, count: int, seed: int
) -> list[SampleRequest]:
    """Return `count` documents for one query, in requests of the dataset's batch size.

    For a cross-encoder, a query and a document have `input_len` tokens together. For an embedding
    model each has as many, and the query counts as one of the inputs.
    """
    generator = _PromptGenerator(tokenizer, seed)

    def make_texts(length: int, num_texts: int) -> list[SampleRequest]:
        shortest, longest = _length_range(length - generator.num_added_tokens, dataset.range_ratio)
        if shortest < 1:
            raise UsageError(
                f"An input length of {dataset.input_len} can leave a query or a document empty.",
                "Raise --random-input-len.",
            )
        lengths = generator.rng.integers(shortest, longest + 1, size=num_texts).tolist()
        return [generator.make_request(generator.random_ids(each), 0) for each in lengths]

    if dataset.is_cross_encoder:
        (query,) = make_texts(dataset.input_len // 2 - 1, 1)
        # In a pair, one separator stands for the special tokens that the query has alone.
        query_len = query.prompt_len - generator.num_added_tokens + 1
        batches = _batch(make_texts(dataset.input_len - query_len, count), dataset.batch_size)
        added_lens = [query_len * batch.num_inputs for batch in batches]
    else:
        (query,) = make_texts(dataset.input_len, 1)
        batches = _batch(make_texts(dataset.input_len, count - 1), dataset.batch_size - 1)
        added_lens = [query.prompt_len] * len(batches)
    return [
        SampleRequest(batch.prompt, batch.prompt_len + added_len, 0, query=str(query.prompt))
        for batch, added_len in zip(batches, added_lens, strict=True)
    ]


def sample_prefix_repetition(
    dataset: PrefixRepetitionDataset, tokenizer: Tokenizer, count: int, seed: int
) -> list[SampleRequest]:
    """Return `count` requests, spread evenly over the dataset's prefixes."""
    generator = _PromptGenerator(tokenizer, seed)
    prefixes = [generator.make_prefix(dataset.prefix_len) for _ in range(dataset.num_prefixes)]
    prefix_indices = np.arange(count) * dataset.num_prefixes // count
    if dataset.shuffle:
        generator.rng.shuffle(prefix_indices)
    return [
        generator.make_request(
            prefixes[prefix_index] + generator.random_ids(dataset.suffix_len), dataset.output_len
        )
        for prefix_index in prefix_indices
    ]


def _batch(requests: Sequence[SampleRequest], size: int) -> list[SampleRequest]:
    """Merge requests of one text each into requests of `size` texts."""
    batches = []
    for start in range(0, len(requests), size):
        members = requests[start : start + size]
        texts = tuple(str(member.prompt) for member in members)
        batches.append(SampleRequest(texts, sum(member.prompt_len for member in members), 0))
    return batches


def _length_range(middle: int, ratio: float) -> tuple[int, int]:
    return math.floor(middle * (1 - ratio)), math.ceil(middle * (1 + ratio))
