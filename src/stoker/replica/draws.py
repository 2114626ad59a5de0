"""From a sequence's sampling rules and tokens to its next Draw, at a cost that follows neither.

Short lists of ids go to the sampler as they are. Longer ones become a table over the vocabulary,
which is built once and then kept up to date. All of it can be built again from the tokens.
"""

import math
from array import array
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from stoker.grammar.protocol import Mask
from stoker.messages import Sampling
from stoker.ops.interface import UNSEEN, Draw, TokenTable

MAX_LISTED_IDS = 256

_Bias = tuple[tuple[int, float], ...]


class _Phrase(NamedTuple):
    """After the tokens `start`, the token `last` gets a bias."""

    start: "array[int]"
    last: int
    bias: float
    earliest: int  # The first position at which it may begin.


class Draws:
    def __init__(self, rules: Sampling, prompt_length: int, vocab: int) -> None:
        self._rules, self._prompt_length, self._vocab = rules, prompt_length, vocab
        self._counts: TokenTable | None = None
        self._counted = 0  # Tokens of the sequence that are in `_counts`.
        self._min_length = max(prompt_length + rules.min_tokens, rules.min_length)
        stops = len(rules.stop_ids) if self._min_length > prompt_length else 0
        listed = len(rules.allowed_ids) + len(rules.bias) + len(rules.suppressed_ids) + stops
        # A table cannot hold a bias that depends on the tokens before.
        changing = any(bias > -math.inf for _, bias in rules.sequence_bias)
        self._long_rules = listed > MAX_LISTED_IDS and not changing
        self._biases: dict[bool, TokenTable] = {}  # By whether it bans the stop ids.
        self._bad_tokens = [word[0] for word in rules.bad_words if len(word) == 1]
        if not self._long_rules:
            self._bad_tokens += rules.suppressed_ids
        self._phrases: dict[int, list[_Phrase]] = defaultdict(list)  # By the end of `start`.
        phrases = [(ids, -math.inf, prompt_length) for ids in rules.bad_words if len(ids) > 1]
        phrases += [(ids, bias, 0) for ids, bias in rules.sequence_bias]
        for (*start, last), bias, earliest in phrases:
            self._phrases[start[-1]].append(_Phrase(array("i", start), last, bias, earliest))

    def next(self, tokens: "array[int]", settled: int, mask: Mask) -> Draw:
        """Tokens past the first `settled` are speculative, and may be taken back."""
        rules = self._rules
        too_soon = len(tokens) < self._min_length and not (mask.complete or mask.unfinished)
        banned, bias = self._banned_and_bias(tokens)
        if too_soon and not self._long_rules:
            banned += rules.stop_ids
        prompt, output = self._uncounted(tokens, settled)
        return Draw(
            temperature=rules.temperature,
            min_p=rules.min_p,
            top_p=rules.top_p,
            top_k=rules.top_k,
            seed=rules.seed,
            position=len(tokens),
            allowed=() if self._long_rules else rules.allowed_ids,
            banned=banned,
            bias=() if self._long_rules else bias,
            repetition_penalty=rules.repetition_penalty,
            frequency_penalty=rules.frequency_penalty,
            presence_penalty=rules.presence_penalty,
            prompt=prompt,
            output=output,
            mask=mask.bits,
            counts=self._counts,
            biases=self._bias_table(too_soon) if self._long_rules else None,
        )

    def _banned_and_bias(self, tokens: "array[int]") -> tuple[list[int], _Bias]:
        rules = self._rules
        banned, bias = self._bad_tokens.copy(), rules.bias
        for start, last, value, earliest in self._phrases.get(tokens[-1], ()):
            if len(tokens) - len(start) >= earliest and tokens[-len(start) :] == start:
                if value == -math.inf:
                    banned.append(last)
                else:
                    bias = _with_bias(bias, last, value)
        if len(tokens) == self._prompt_length:
            banned += rules.begin_suppressed_ids
        if rules.no_repeat_ngram_size:
            banned += _repeating(tokens, rules.no_repeat_ngram_size, self._vocab)
        return banned, bias

    def _uncounted(self, tokens: "array[int]", settled: int) -> tuple[list[int], list[int]]:
        """The tokens of the prompt and the output that penalties read, and `_counts` lacks."""
        rules, prompt_length = self._rules, self._prompt_length
        repetition = rules.repetition_penalty != 1
        if not (repetition or rules.frequency_penalty or rules.presence_penalty):
            return [], []
        first = 0 if repetition else prompt_length
        if settled - first <= MAX_LISTED_IDS:
            return tokens[first:prompt_length].tolist(), tokens[prompt_length:].tolist()
        if self._counts is None:
            self._counts = self._count(tokens[first:prompt_length], tokens[prompt_length:settled])
        else:
            for token in tokens[self._counted : settled]:
                self._counts.set(token, max(self._counts.values[token], 0) + 1)
        self._counted = settled
        return [], tokens[settled:].tolist()

    def _count(self, prompt: "array[int]", output: "array[int]") -> TokenTable:
        counts = np.full(self._vocab, UNSEEN, np.float32)
        counts[np.asarray(prompt)] = 0
        ids, repeats = np.unique(np.asarray(output), return_counts=True)
        counts[ids] = repeats
        return TokenTable(counts)

    def _bias_table(self, ban_stops: bool) -> TokenTable:
        if ban_stops not in self._biases:
            rules = self._rules
            # Adding -0.0 changes no bit of any logit.
            values = np.full(self._vocab, -np.inf if rules.allowed_ids else -0.0, np.float32)
            values[list(rules.allowed_ids)] = -0.0
            values[[token for token, _ in rules.bias]] += np.array(
                [bias for _, bias in rules.bias], np.float32
            )
            values[list(rules.suppressed_ids)] = -np.inf
            if ban_stops:
                values[list(rules.stop_ids)] = -np.inf
            self._biases[ban_stops] = TokenTable(values)
        return self._biases[ban_stops]


def _with_bias(bias: _Bias, token: int, value: float) -> _Bias:
    values = dict(bias)
    values[token] = values.get(token, 0.0) + value
    return tuple(values.items())


def _repeating(tokens: "array[int]", size: int, vocab: int) -> list[int]:
    """The tokens that would complete an n-gram of this size for the second time."""
    ids = np.asarray(tokens)
    ends = np.arange(size - 1, len(ids))
    for back in range(1, size):
        if not len(ends):
            break
        ends = ends[ids[ends - back] == ids[-back]]
    return [token for token in np.unique(ids[ends]).tolist() if token < vocab]
