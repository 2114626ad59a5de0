"""Sends a trainer's tensors, under the name that vLLM has for that."""

from collections.abc import Callable, Iterable
from typing import Any

from stoker.distributed.weight_transfer.nccl_common import WeightSender


def packed_nccl_broadcast_producer(
    iterator: Iterable[tuple[str, Any]],
    group: WeightSender,
    src: int,
    post_iter_func: Callable[[tuple[str, Any]], Any],
    buffer_size_bytes: int | None = None,
    num_buffers: int | None = None,
) -> None:
    """Send the tensor that `post_iter_func` makes of each pair. `src` and the sizes are ignored."""
    group.send_tensors((pair[0], post_iter_func(pair)) for pair in iterator)
