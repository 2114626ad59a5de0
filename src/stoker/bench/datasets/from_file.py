"""Samples requests from the entries of a `sharegpt` or `custom` dataset."""

import random
from collections.abc import Sequence
from itertools import islice

from stoker.bench.config import FileDataset
from stoker.bench.datasets.reader import Entry
from stoker.bench.request import SampleRequest
from stoker.errors import StokerError
from stoker.logs import escape_control_chars
from stoker.progress import print_status
from stoker.text.template import ChatTemplate, TemplateFailed
from stoker.text.tokenizer import Tokenizer

# vLLM's bounds on a ShareGPT conversation. Results are comparable only under the same ones.
MIN_TOKENS = 4
MAX_PROMPT_TOKENS = 1024
MAX_TOTAL_TOKENS = 2048


def sample_from_entries(
    dataset: FileDataset,
    entries: Sequence[Entry],
    tokenizer: Tokenizer | None,
    template: ChatTemplate | None,
    count: int,
    seed: int,
) -> list[SampleRequest]:
    """Return `count` requests, or with a count of 0 all that are usable."""

    def count_tokens(text: str) -> int:
        return len(tokenizer.encode(text, special=True)) if tokenizer else 0

    def convert(entry: Entry) -> SampleRequest:
        text = _render(template, entry.prompt, dataset) if template else entry.prompt
        return SampleRequest(
            text, count_tokens(text), entry.output_len or count_tokens(entry.answer)
        )

    def is_usable(request: SampleRequest) -> bool:
        return dataset.format == "custom" or (
            MIN_TOKENS <= request.prompt_len <= MAX_PROMPT_TOKENS
            and (request.max_tokens >= MIN_TOKENS or dataset.output_len is not None)
            and request.prompt_len + request.max_tokens <= MAX_TOTAL_TOKENS
        )

    order = list(entries)
    if dataset.shuffle:
        random.Random(seed).shuffle(order)
    requests = list(islice(filter(is_usable, map(convert, order)), count or None))
    if not requests:
        raise StokerError(
            f"No conversation in {dataset.path} is usable.",
            f"A prompt needs {MIN_TOKENS} to {MAX_PROMPT_TOKENS:,} tokens, an answer at least "
            f"{MIN_TOKENS}, and both together at most {MAX_TOTAL_TOKENS:,}.",
        )
    if len(requests) < count:
        outcome = "repeats may hit the prefix cache" if dataset.oversample else "each is sent once"
        print_status(
            f"{dataset.path} has {len(requests)} usable prompts for {count} requests: {outcome}."
        )
        if dataset.oversample:
            rng = random.Random(seed)
            requests += [rng.choice(requests) for _ in range(count - len(requests))]
    return requests


def _render(template: ChatTemplate, text: str, dataset: FileDataset) -> str:
    try:
        return template.render([{"role": "user", "content": text}], **dataset.chat_template_kwargs)
    except TemplateFailed as error:
        raise StokerError(
            f"The chat template failed on a prompt of {dataset.path}: "
            f"{escape_control_chars(str(error))}.",
            "Pass --skip-chat-template to send the prompts as they are.",
        ) from None
