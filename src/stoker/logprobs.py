"""Log probabilities as the Python API returns them."""

from dataclasses import dataclass

from msgspec import Struct

__all__ = ["Logprob", "PromptLogprobs", "SampleLogprobs"]


# It is a dataclass too, because programs call `dataclasses.asdict` on outputs.
@dataclass(init=False, repr=False, eq=False, match_args=False)
class Logprob(Struct, gc=False):
    """The log probability of one token at one position. The likeliest token has rank 1.

    An evaluation keeps millions. The garbage collector tracks neither these nor the dicts that hold
    them, and would otherwise take several times as long as building them.
    """

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


# One dict for each position, keyed by token id. A prompt's first position has None.
SampleLogprobs = list[dict[int, Logprob]]
PromptLogprobs = list[dict[int, Logprob] | None]
