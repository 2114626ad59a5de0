"""`return_sampling_mask`: the tokens from which each output token was sampled.

A trainer needs them to normalize its own logprobs as the sampler did. They are those of the
`top_k` best processed logprobs that no filter has removed, so the worker does nothing special.
"""

import math
from typing import Any

from stoker.engine.request import SamplingFields
from stoker.entrypoints.output_collector import RequestOutputCollector
from stoker.errors import InvalidArgument, RequestError
from stoker.logprobs import Logprob
from stoker.outputs import CompletionOutput, SamplingMask


def keywords_for_masks(keywords: dict[str, Any]) -> dict[str, Any]:
    """An engine's keywords, with what its masks need."""
    if keywords.get("logprobs_mode") != "processed_logprobs":
        raise InvalidArgument('return_sampling_mask needs logprobs_mode="processed_logprobs".')
    return keywords | {"max_logprobs": -1}


def count_logprobs_for_mask(fields: SamplingFields, num_wanted: int | None, vocab_size: int) -> int:
    """How many logprobs to ask the engine for, of which the caller wants `num_wanted`."""
    if fields.top_k is None or fields.top_k <= 0 or fields.temperature == 0:
        raise RequestError(
            "return_sampling_mask needs a top_k above 0, which bounds the mask, and a temperature "
            "above 0."
        )
    if fields.logprob_token_ids:
        raise RequestError("return_sampling_mask cannot be used with logprob_token_ids.")
    if num_wanted is not None and num_wanted < 0:
        return num_wanted
    return max(min(fields.top_k, vocab_size), num_wanted or 0)


class SamplingMaskCollector(RequestOutputCollector):
    """Turns a completion's logprobs into its mask, and keeps those that the caller asked for."""

    def __init__(self, *arguments: Any, num_logprobs: int | None) -> None:
        super().__init__(*arguments)
        self._num_logprobs = num_logprobs

    def _snapshot(self, completion: CompletionOutput) -> CompletionOutput:
        copy = super()._snapshot(completion)
        positions = copy.logprobs or []
        copy.sampling_mask = SamplingMask(list(map(_list_candidates, positions)))
        if (count := self._num_logprobs) is None:
            copy.logprobs = copy.cumulative_logprob = None
        elif count >= 0:
            copy.logprobs = [_keep_best(position, count) for position in positions]
        return copy


def _list_candidates(position: dict[int, Logprob]) -> list[int]:
    return sorted(token for token, each in position.items() if each.logprob > -math.inf)


def _keep_best(position: dict[int, Logprob], count: int) -> dict[int, Logprob]:
    """The sampled token, which comes first, and the `count` best."""
    return {
        token: each
        for index, (token, each) in enumerate(position.items())
        if index == 0 or (each.rank or 0) <= count
    }
