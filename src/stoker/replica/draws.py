"""From a sequence's sampling rules and tokens to its next Draw, at a cost that follows neither.

Short lists of ids go to the sampler as they are. Longer ones become a table over the vocabulary,
which is built once and then kept up to date. All of it can be built again from the tokens.
"""

from array import array
from collections import defaultdict

import numpy as np

from stoker.grammar.protocol import Mask
from stoker.messages import Sampling
from stoker.ops.interface import UNSEEN, Draw, TokenTable

MAX_LISTED_IDS = 256


class Draws:
    def __init__(self, rules: Sampling, prompt_length: int, vocab: int) -> None:
        self._rules, self._prompt_length, self._vocab = rules, prompt_length, vocab
        self._counts: TokenTable | None = None
        self._counted = 0  # Tokens of the sequence that are in `_counts`.
        stops = len(rules.stop_ids) if rules.min_tokens else 0
        self._long_rules = len(rules.allowed_ids) + len(rules.bias) + stops > MAX_LISTED_IDS
        self._biases: dict[bool, TokenTable] = {}  # By whether it bans the stop ids.
        self._bad_tokens = [word[0] for word in rules.bad_words if len(word) == 1]
        # By the token before its last: the rest of a bad word, and its last token.
        self._bad_words: dict[int, list[tuple[array[int], int]]] = defaultdict(list)
        for *start, last in rules.bad_words:
            if start:
                self._bad_words[start[-1]].append((array("i", start), last))

    def next(self, tokens: "array[int]", settled: int, mask: Mask) -> Draw:
        """Tokens past the first `settled` are speculative, and may be taken back."""
        rules = self._rules
        produced = len(tokens) - self._prompt_length
        too_soon = produced < rules.min_tokens and not (mask.complete or mask.unfinished)
        banned = self._banned(tokens)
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
            bias=() if self._long_rules else rules.bias,
            repetition_penalty=rules.repetition_penalty,
            frequency_penalty=rules.frequency_penalty,
            presence_penalty=rules.presence_penalty,
            prompt=prompt,
            output=output,
            mask=mask.bits,
            counts=self._counts,
            biases=self._bias_table(too_soon) if self._long_rules else None,
        )

    def _banned(self, tokens: "array[int]") -> list[int]:
        produced = len(tokens) - self._prompt_length
        return self._bad_tokens + [
            last
            for start, last in self._bad_words.get(tokens[-1], ())
            if len(start) <= produced and tokens[-len(start) :] == start
        ]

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
            if ban_stops:
                values[list(rules.stop_ids)] = -np.inf
            self._biases[ban_stops] = TokenTable(values)
        return self._biases[ban_stops]
