"""Log probabilities as the Python API returns them."""

from dataclasses import dataclass

__all__ = ["Logprob", "PromptLogprobs", "SampleLogprobs"]


@dataclass(slots=True)
class Logprob:
    """The log probability of one token at one position. The likeliest token has rank 1."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


# One dict for each position, keyed by token id. A prompt's first position has None.
SampleLogprobs = list[dict[int, Logprob]]
PromptLogprobs = list[dict[int, Logprob] | None]
