"""The model runner's state for one request, from which it builds the sampler's metadata.

A step's cost grows neither with the context nor with the sampling settings. Short lists of token
ids go to the sampler as they are. Longer ones become a table over the vocabulary, which is built
once and then kept up to date. All of it can be rebuilt from the tokens.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoker.ipc.engine_messages import ResolvedSampling
from stoker.ops.interface import UNSEEN, SamplingMetadata, TokenTable
from stoker.scheduler.output import NewRequestData
from stoker.structured_output.protocol import TokenBitmask
from stoker.worker.mrope import MRopePositions
from stoker.worker.ngram_index import NgramIndex

MAX_LISTED_IDS = 256  # More token ids than this become a table.

Masks = dict[int, TokenBitmask]  # One request's structured output masks, by position.
_LogitBias = tuple[tuple[int, float], ...]
_ALLOW_ALL = TokenBitmask(b"")


class RequestState:
    """The model runner's copy of a request's tokens, and what it derives from them."""

    def __init__(self, request: NewRequestData, vocab_size: int) -> None:
        self.request_id = request.request_id
        self.num_prompt_tokens = request.num_prompt_tokens
        self.sampling = request.sampling
        self.pooling = request.pooling
        self.token_ids = request.token_ids
        self.num_verified_tokens = len(self.token_ids)  # Any after these are draft tokens.
        self.num_draft_model_tokens = 0  # Those that the draft model has computed.
        self.mrope = MRopePositions(request.mm_items) if request.mm_items else None
        self.ngram_index: NgramIndex | None = None
        self._vocab_size = vocab_size
        self._builder: _MetadataBuilder | None = None

    def append_token(self, token_id: int) -> None:
        self.token_ids.append(token_id)
        self.num_verified_tokens += 1

    def drop_drafts(self) -> None:
        del self.token_ids[self.num_verified_tokens :]

    def free_tables(self) -> None:
        """Free the large tables while the request waits. They are rebuilt when next needed."""
        self._builder = None
        self.ngram_index = None

    def sampling_metadata(self, masks: Masks | None = None) -> SamplingMetadata:
        """How to sample the token that follows `token_ids`."""
        if self._builder is None:
            self._builder = _MetadataBuilder(
                self.sampling, self.num_prompt_tokens, self._vocab_size
            )
        mask = masks.get(len(self.token_ids), _ALLOW_ALL) if masks else _ALLOW_ALL
        return self._builder.build(self.token_ids, self.num_verified_tokens, mask)

    def sampling_metadata_after(
        self, drafts: Sequence[int], masks: Masks | None
    ) -> list[SamplingMetadata]:
        """How to sample the token that follows each draft token, supposing that it is accepted."""
        metadata = []
        for token_id in drafts:
            self.token_ids.append(token_id)
            metadata.append(self.sampling_metadata(masks))
        self.drop_drafts()
        return metadata


class _Phrase(NamedTuple):
    """A bad word or a sequence bias: after the tokens of `prefix`, `last` gets a logit bias."""

    prefix: "array[int]"
    last: int
    bias: float
    earliest_start: int  # The first position at which the prefix may begin.


class _MetadataBuilder:
    """Turns one request's sampling settings and tokens into the sampler's metadata."""

    def __init__(self, sampling: ResolvedSampling, num_prompt_tokens: int, vocab_size: int) -> None:
        self._sampling = sampling
        self._num_prompt_tokens = num_prompt_tokens
        self._vocab_size = vocab_size
        self._count_table: TokenTable | None = None
        self._num_counted_tokens = 0  # Those of the sequence that `_count_table` includes.
        self._min_length = max(num_prompt_tokens + sampling.min_tokens, sampling.min_length)

        num_listed = (
            len(sampling.allowed_token_ids)
            + len(sampling.logit_bias)
            + len(sampling.suppress_token_ids)
        )
        if self._min_length > num_prompt_tokens:
            num_listed += len(sampling.stop_token_ids)
        # A table cannot hold a bias that depends on the preceding tokens.
        has_changing_bias = any(bias > -math.inf for _, bias in sampling.sequence_bias)
        self._uses_bias_table = num_listed > MAX_LISTED_IDS and not has_changing_bias
        self._bias_tables: dict[bool, TokenTable] = {}  # By whether it bans the stop tokens.

        self._always_banned = [word[0] for word in sampling.bad_words_token_ids if len(word) == 1]
        if not self._uses_bias_table:
            self._always_banned += sampling.suppress_token_ids
        self._phrases: dict[int, list[_Phrase]] = defaultdict(list)  # By their prefix's last token.
        phrases = [
            (ids, -math.inf, num_prompt_tokens)
            for ids in sampling.bad_words_token_ids
            if len(ids) > 1
        ]
        phrases += [(ids, bias, 0) for ids, bias in sampling.sequence_bias]
        for (*prefix, last), bias, earliest in phrases:
            self._phrases[prefix[-1]].append(_Phrase(array("i", prefix), last, bias, earliest))

    def build(
        self, token_ids: "array[int]", num_verified: int, mask: TokenBitmask
    ) -> SamplingMetadata:
        """The metadata for the next token. Tokens past `num_verified` may yet be rolled back."""
        sampling = self._sampling
        # A grammar decides for itself where the output may end.
        bans_stops = len(token_ids) < self._min_length and not (
            mask.must_stop or mask.is_unfinished
        )
        banned, bias = self._banned_and_bias(token_ids)
        if bans_stops and not self._uses_bias_table:
            banned += sampling.stop_token_ids
        prompt, output = self._update_counts(token_ids, num_verified)
        return SamplingMetadata(
            temperature=sampling.temperature,
            min_p=sampling.min_p,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            seed=sampling.seed,
            position=len(token_ids),
            allowed_token_ids=() if self._uses_bias_table else sampling.allowed_token_ids,
            banned_token_ids=banned,
            logit_bias=() if self._uses_bias_table else bias,
            repetition_penalty=sampling.repetition_penalty,
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            prompt_token_ids=prompt,
            output_token_ids=output,
            grammar_bitmask=mask.bits,
            count_table=self._count_table,
            bias_table=self._bias_table(bans_stops) if self._uses_bias_table else None,
        )

    def _banned_and_bias(self, token_ids: "array[int]") -> tuple[list[int], _LogitBias]:
        """The tokens that may not follow these, and the logit bias that applies after them."""
        sampling = self._sampling
        banned = self._always_banned.copy()
        bias = sampling.logit_bias
        for prefix, last, value, earliest in self._phrases.get(token_ids[-1], ()):
            if len(token_ids) - len(prefix) >= earliest and token_ids[-len(prefix) :] == prefix:
                if value == -math.inf:
                    banned.append(last)
                else:
                    bias = _add_bias(bias, last, value)
        if len(token_ids) == self._num_prompt_tokens:
            banned += sampling.begin_suppress_token_ids
        if sampling.no_repeat_ngram_size:
            banned += _ngram_repeats(token_ids, sampling.no_repeat_ngram_size, self._vocab_size)
        return banned, bias

    def _update_counts(
        self, token_ids: "array[int]", num_verified: int
    ) -> tuple[list[int], list[int]]:
        """Update the penalties' table, and return the prompt and output tokens that it lacks."""
        sampling = self._sampling
        num_prompt_tokens = self._num_prompt_tokens
        reads_prompt = sampling.repetition_penalty != 1
        if not (reads_prompt or sampling.frequency_penalty or sampling.presence_penalty):
            return [], []
        first = 0 if reads_prompt else num_prompt_tokens
        if num_verified - first <= MAX_LISTED_IDS:
            return token_ids[first:num_prompt_tokens].tolist(), token_ids[
                num_prompt_tokens:
            ].tolist()
        if self._count_table is None:
            self._count_table = self._make_count_table(
                token_ids[first:num_prompt_tokens], token_ids[num_prompt_tokens:num_verified]
            )
        else:
            for token_id in token_ids[self._num_counted_tokens : num_verified]:
                self._count_table.set(token_id, max(self._count_table.values[token_id], 0) + 1)
        self._num_counted_tokens = num_verified
        return [], token_ids[num_verified:].tolist()

    def _make_count_table(self, prompt: "array[int]", output: "array[int]") -> TokenTable:
        counts = np.full(self._vocab_size, UNSEEN, np.float32)
        counts[np.asarray(prompt)] = 0
        ids, repeats = np.unique(np.asarray(output), return_counts=True)
        counts[ids] = repeats
        return TokenTable(counts)

    def _bias_table(self, bans_stops: bool) -> TokenTable:
        if bans_stops not in self._bias_tables:
            sampling = self._sampling
            # Adding -0.0 changes no bit of any logit.
            default = -np.inf if sampling.allowed_token_ids else -0.0
            values = np.full(self._vocab_size, default, np.float32)
            values[list(sampling.allowed_token_ids)] = -0.0
            values[[token_id for token_id, _ in sampling.logit_bias]] += np.array(
                [bias for _, bias in sampling.logit_bias], np.float32
            )
            values[list(sampling.suppress_token_ids)] = -np.inf
            if bans_stops:
                values[list(sampling.stop_token_ids)] = -np.inf
            self._bias_tables[bans_stops] = TokenTable(values)
        return self._bias_tables[bans_stops]


def _add_bias(bias: _LogitBias, token_id: int, value: float) -> _LogitBias:
    values = dict(bias)
    values[token_id] = values.get(token_id, 0.0) + value
    return tuple(values.items())


def _ngram_repeats(token_ids: "array[int]", size: int, vocab_size: int) -> list[int]:
    """The tokens that would complete an n-gram of this size for the second time."""
    ids = np.asarray(token_ids)
    ends = np.arange(size - 1, len(ids))
    for back in range(1, size):
        if not len(ends):
            break
        ends = ends[ids[ends - back] == ids[-back]]
    return [token_id for token_id in np.unique(ids[ends]).tolist() if token_id < vocab_size]
