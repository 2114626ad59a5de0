"""Sampling tokens from logits, and computing logprobs."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.ipc.engine_messages import Logprobs
from stoker.ops.interface.base import BaseOps
from stoker.ops.interface.token_table import TokenTable

# What `sample` returns in place of a token id.
NOT_FINITE = -1
ALL_MASKED = -2


class SamplingMetadata(NamedTuple):
    """The parameters for sampling one token.

    The random noise depends only on the seed and the position, so the batch cannot affect it.
    """

    temperature: float = 1.0
    min_p: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    position: int = 0
    allowed_token_ids: Sequence[int] = ()
    banned_token_ids: Sequence[int] = ()
    logit_bias: Sequence[tuple[int, float]] = ()
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    prompt_token_ids: Sequence[int] = ()  # Only penalties read these two.
    output_token_ids: Sequence[int] = ()
    # Bit i % 8 of byte i // 8 allows token i, and tokens past the end are masked. Empty allows all.
    # It is applied to the logits in place, so that even raw logprobs cover allowed tokens only.
    grammar_bitmask: bytes = b""
    # Tables take the place of lists too long to read at every step, and apply on top of the lists.
    count_table: TokenTable | None = (
        None  # Occurrences in the output, 0 for a prompt token, or UNSEEN.
    )
    bias_table: TokenTable | None = None  # -inf bans a token. If set, `logit_bias` is empty.


class LogprobRequest(NamedTuple):
    """Asks for one token's logprob in a row of logits, and the row's `num_logprobs` best."""

    row: int
    token_id: int
    num_logprobs: int
    logprob_token_ids: Sequence[int] = ()  # If not empty, reported in place of the best.


SampledToken = tuple[int, Logprobs | None]


class SamplerOutput(NamedTuple):
    """A batch's sampled tokens, which may still be on their way to the host."""

    token_ids: Tensor  # Int32, on the device, so the next step can read them before the host does.
    wait: Callable[[], list[SampledToken]]  # Waits for each row's token id and logprobs.


class SamplingOps(BaseOps):
    """The sampler."""

    def sample_with_logprobs(
        self,
        logits: Tensor,
        metadata: Sequence[SamplingMetadata],
        logprob_requests: Sequence[LogprobRequest],
        keep_processed: bool,
        normalize: bool,
    ) -> SamplerOutput:
        """Sample each row, and compute the sampled token's logprobs in the requested rows.

        The `token_id` of each request is replaced by the token that was sampled in its row.
        """
        tokens = self.sample(logits, metadata, keep_processed)
        requests = [
            request._replace(token_id=tokens[request.row])
            for request in logprob_requests
            if tokens[request.row] >= 0
        ]
        logprobs = self.compute_logprobs(logits, requests, normalize) if requests else []
        by_row = {request.row: each for request, each in zip(requests, logprobs, strict=True)}
        sampled = [(token, by_row.get(row)) for row, token in enumerate(tokens)]
        return SamplerOutput(
            self.device.upload(torch.tensor(tokens, dtype=torch.int32)), lambda: sampled
        )

    @abstractmethod
    def sample(
        self, logits: Tensor, metadata: Sequence[SamplingMetadata], keep_processed: bool = False
    ) -> list[int]:
        """Return a token id for each row, or NOT_FINITE or ALL_MASKED.

        With `keep_processed`, each row is overwritten with its processed logits.
        """

    @abstractmethod
    def compute_logprobs(
        self, logits: Tensor, logprob_requests: Sequence[LogprobRequest], normalize: bool = True
    ) -> list[Logprobs]:
        """Return each request's logprobs, or its logits if `normalize` is off.

        A row with no finite maximum gives NaN.
        """
