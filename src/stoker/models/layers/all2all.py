"""Dispatch and combine: how tokens reach experts that are spread over data-parallel replicas.

Every rank gets every replica's tokens, runs its own experts on them, and the ranks sum.
"""

import torch
from torch import Tensor

from stoker.intmath import ceil_div
from stoker.weights.sharding import ParallelState


def dispatch(parallel: ParallelState, x: Tensor, collective_id: object) -> Tensor:
    """Gather the rows of all replicas, in their order. In a dummy batch, `x` has none."""
    assert parallel.ep_group
    config = parallel.rank_info.parallel_config
    tp_size = config.tensor_parallel_size
    token_counts = parallel.num_tokens_across_dp
    width = x.shape[1]

    # The TP ranks of a replica all have the same tokens, so each sends only its own subset.
    subset = x[parallel.rank_info.tp_rank :: tp_size]
    sent = x.new_zeros(ceil_div(max(token_counts), tp_size), width)
    sent[: len(subset)] = subset
    gathered_width = width * config.world_size_across_dp
    gathered = parallel.ep_group.all_gather(sent, gathered_width, collective_id)
    by_replica = gathered.view(len(sent), len(token_counts), tp_size, width).unbind(1)
    unpadded = [
        tokens.flatten(0, 1)[:count] for tokens, count in zip(by_replica, token_counts, strict=True)
    ]
    return torch.cat(unpadded)


def combine(parallel: ParallelState, x: Tensor, collective_id: object) -> Tensor:
    """Sum the results for the dispatched rows over all ranks, and return this replica's rows."""
    assert parallel.ep_group
    summed = parallel.ep_group.all_reduce(x, collective_id)
    token_counts, dp_rank = parallel.num_tokens_across_dp, parallel.rank_info.dp_rank
    first = sum(token_counts[:dp_rank])
    return summed[first : first + token_counts[dp_rank]]
