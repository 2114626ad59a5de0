"""Scores documents: by a cross-encoder's one label, or by the cosine of two embeddings."""

import math
import operator
from array import array
from collections.abc import Sequence
from typing import Literal

from stoker.engine.pooling.request import ProcessedPoolingRequest
from stoker.ipc.engine_messages import Array
from stoker.ipc.model_info import PoolingInfo


def find_score_task(info: PoolingInfo) -> Literal["classify", "embed"] | None:
    """The task with which a model scores a document against a query, or None if it cannot."""
    if info.tasks[0] == "classify":
        return "classify" if info.output_size == 1 else None
    return "embed" if "embed" in info.tasks else None


def compute_scores(request: ProcessedPoolingRequest, outputs: Sequence[Array]) -> list[float]:
    """Each document's score, rounded to float32, from the outputs of a request for scores."""
    vectors = [array("f", output.data) for output in outputs]
    if not request.num_queries:
        return [vector[0] for vector in vectors]
    queries, documents = vectors[: request.num_queries], vectors[request.num_queries :]
    if len(queries) == 1:
        queries *= len(documents)
    return array("f", map(_cosine, queries, documents)).tolist()


def _cosine(first: Sequence[float], second: Sequence[float]) -> float:
    """Each product is exact in a double, so the result depends on no order of summation."""
    lengths = math.hypot(*first) * math.hypot(*second)
    return math.fsum(map(operator.mul, first, second)) / lengths if lengths else 0.0
