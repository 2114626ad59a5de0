"""Prompts chosen from the entries of a data file."""

import random
from collections.abc import Sequence
from itertools import islice

from stoker.bench.datafile import Entry
from stoker.bench.options import FileData
from stoker.bench.progress import say
from stoker.bench.reply import Prompt
from stoker.errors import StokerError
from stoker.logs import printable
from stoker.text.template import ChatTemplate, TemplateFailed
from stoker.text.tokenizer import Tokenizer

# vLLM's bounds on a ShareGPT conversation, in tokens. Results compare only under the same ones.
MIN_TOKENS, MAX_PROMPT_TOKENS, MAX_TOTAL_TOKENS = 4, 1024, 2048


def recorded_prompts(
    data: FileData,
    entries: Sequence[Entry],
    tokenizer: Tokenizer | None,
    template: ChatTemplate | None,
    count: int,
    seed: int,
) -> list[Prompt]:
    """`count` prompts, or with 0 all that are usable."""

    def length(text: str) -> int:
        return len(tokenizer.encode(text, special=True)) if tokenizer else 0

    def convert(entry: Entry) -> Prompt:
        text = _render(template, entry.prompt, data) if template else entry.prompt
        return Prompt(text, length(text), entry.output_len or length(entry.answer))

    def usable(prompt: Prompt) -> bool:
        return data.format == "custom" or (
            MIN_TOKENS <= prompt.tokens <= MAX_PROMPT_TOKENS
            and (prompt.max_tokens >= MIN_TOKENS or data.output_len is not None)
            and prompt.tokens + prompt.max_tokens <= MAX_TOTAL_TOKENS
        )

    order = list(entries)
    if data.shuffle:
        random.Random(seed).shuffle(order)
    prompts = list(islice(filter(usable, map(convert, order)), count or None))
    if not prompts:
        raise StokerError(
            f"No conversation in {data.path} is usable.",
            f"A prompt needs {MIN_TOKENS} to {MAX_PROMPT_TOKENS:,} tokens, an answer at least "
            f"{MIN_TOKENS}, and both together at most {MAX_TOTAL_TOKENS:,}.",
        )
    if len(prompts) < count:
        outcome = "repeats may hit the prefix cache" if data.oversample else "each is sent once"
        say(f"{data.path} has {len(prompts)} usable prompts for {count} requests: {outcome}.")
        if data.oversample:
            rng = random.Random(seed)
            prompts += [rng.choice(prompts) for _ in range(count - len(prompts))]
    return prompts


def _render(template: ChatTemplate, text: str, data: FileData) -> str:
    try:
        return template.render([{"role": "user", "content": text}], **data.template_variables)
    except TemplateFailed as error:
        raise StokerError(
            f"The chat template failed on a prompt of {data.path}: {printable(str(error))}.",
            "Pass --skip-chat-template to send the prompts as they are.",
        ) from None
