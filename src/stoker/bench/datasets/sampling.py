"""Draws a benchmark's requests from whichever dataset it names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from stoker.bench.config import (
    Dataset,
    FileDataset,
    PrefixRepetitionDataset,
    RandomDataset,
    RerankDataset,
)
from stoker.bench.datasets.from_file import sample_from_entries
from stoker.bench.datasets.reader import Entry
from stoker.bench.datasets.synthetic import sample_prefix_repetition, sample_random, sample_rerank
from stoker.bench.request import SampleRequest
from stoker.checkpoint.source import find_tokenizer
from stoker.errors import StokerError
from stoker.logs import escape_control_chars
from stoker.text.template import load_template
from stoker.text.tokenizer import Tokenizer


class LoadedTokenizer(NamedTuple):
    """A tokenizer, and where it came from."""

    name: str
    directory: Path
    tokenizer: Tokenizer


def load_tokenizer(name: str, mode: Literal["auto", "hf"]) -> LoadedTokenizer:
    directory = find_tokenizer(name)
    return LoadedTokenizer(name, directory, Tokenizer(directory, mode=mode))


def sample_requests(
    dataset: Dataset,
    entries: Sequence[Entry],
    loaded: LoadedTokenizer | None,
    count: int,
    seed: int,
) -> list[SampleRequest]:
    """Return the requests for `count` prompts. `entries` are those of a dataset that is a file."""
    if loaded is None:
        assert isinstance(dataset, FileDataset), "only a file can do without a tokenizer"
        return sample_from_entries(dataset, entries, None, None, count, seed)
    tokenizer = loaded.tokenizer
    if isinstance(dataset, RandomDataset):
        return sample_random(dataset, tokenizer, count, seed)
    if isinstance(dataset, RerankDataset):
        return sample_rerank(dataset, tokenizer, count, seed)
    if isinstance(dataset, PrefixRepetitionDataset):
        return sample_prefix_repetition(dataset, tokenizer, count, seed)
    template = None
    if dataset.apply_template:
        template = load_template(loaded.directory, tokenizer.special_tokens_map)
        if template is None:
            raise StokerError(
                f"{escape_control_chars(loaded.name)} has no chat template.",
                "Pass --skip-chat-template to send the prompts as they are.",
            )
    return sample_from_entries(dataset, entries, tokenizer, template, count, seed)
