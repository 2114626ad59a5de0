"""Adds the indexer of DeepSeek Sparse Attention to the graph.

An indexer scores pairs of tokens, which no symbolic tensor can hold. `IndexerScores` stands for
those scores, and allows exactly the steps that `ops.indexer_topk` computes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stoker.models.transformers.graph import Indexer, Unsupported
from stoker.models.transformers.symbolic import (
    NUM_TOKENS,
    Symbolic,
    add_node,
    lift,
    token_columns,
)
from stoker.ops.interface import IndexSpec


class _OtherIndexer(Unsupported):
    def __init__(self) -> None:
        super().__init__(
            "selects tokens for sparse attention in a way that Stoker has no kernel for"
        )


@dataclass(frozen=True)
class IndexerScores:
    """For each pair of tokens: q . k, then its ReLU, and then the weighted sum over heads."""

    q: Tensor  # [1, tokens, heads, size]
    k: Symbolic  # [1, 1, size, tokens]
    is_rectified: bool = False
    head_weights: Tensor | None = None

    @staticmethod
    def matches(a: object, b: object) -> bool:
        """Whether `a @ b` multiplies each token's query heads by all tokens' one key."""
        if not (isinstance(a, Symbolic) and isinstance(b, Symbolic) and a.ndim == 4):
            return False
        return a.shape[:2] == (1, NUM_TOKENS) and b.shape == (1, 1, a.shape[3], NUM_TOKENS)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> "IndexerScores":
        scores = args[-1]
        if isinstance(scores, cls) and scores.head_weights is None:
            if func is functional.relu:
                return replace(scores, is_rectified=True)
            if func is torch.matmul and scores.is_rectified and args[0].shape[2] == 1:
                return replace(scores, head_weights=args[0])
        raise _OtherIndexer

    def __mul__(self, factor: object) -> "IndexerScores":
        if not (isinstance(factor, float) and factor > 0):
            raise _OtherIndexer
        return self  # A positive factor changes no token's rank.

    def squeeze(self, dim: int) -> "IndexerScores":
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else _OtherIndexer()


def select_indexer_tokens(
    scores: object, attention_mask: Any, budget: int, **kwargs: Any
) -> Tensor:
    if not isinstance(scores, IndexerScores) or scores.head_weights is None:
        raise _OtherIndexer
    graph = scores.k.graph
    q, k, weights = (
        token_columns(lift(graph, each)) for each in (scores.q, scores.k.mT, scores.head_weights)
    )
    node = Indexer(width=budget, operands=(q, k, weights), spec=IndexSpec(len(k)))
    return add_node(graph, node, budget)


def _unsupported(*args: Any, **kwargs: Any) -> None:
    raise _OtherIndexer


# By the name that the function has in a modeling file of transformers. The mask is left out, since
# attention is also given the indices.
INDEXER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "prepare_indexer_keys": lambda keys, *args, **kwargs: keys,  # It only removes padding.
    "select_indexer_tokens": select_indexer_tokens,
    "build_attention_mask_from_topk": lambda *args, **kwargs: None,
    "prepare_compression_groups": _unsupported,
}
