"""Dividing layers among the stages of a pipeline.

The stages form a ring. Stage 0 embeds, the others take the early layers in turn, and stage 0 has
the last ones and the head. So the scheduler, the sampler and tied embeddings are all in one place.
"""

from bisect import bisect_right

from stoker.errors import UsageError


def divide(bound: list[bool], stages: int) -> list[int]:
    """Each layer's stage. A layer that is `bound` stays with the one before it."""
    starts = [index for index, each in enumerate(bound) if not (each and index)]
    if stages > len(starts):
        raise UsageError(
            f"--pipeline-parallel-size is {stages}, but the model's {len(bound)} layers "
            f"make at most {len(starts)} stages.",
            f"It can be from 1 to {len(starts)}.",
        )
    # Rounding up spares the last layers' stage, which also has the head.
    edges = [starts[-(-len(starts) * stage // stages)] for stage in range(stages)]
    return [bisect_right(edges, index) % stages for index in range(len(bound))]
