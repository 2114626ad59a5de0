"""Builds the Python API's outputs from a pooling request that has finished."""

from array import array
from collections.abc import Iterator
from typing import Any

from stoker.engine.pooling.job import PoolingJob
from stoker.engine.pooling.scoring import compute_scores
from stoker.ipc.engine_messages import Array
from stoker.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)


def build_embeddings(job: PoolingJob, request_ids: Iterator[str]) -> list[EmbeddingRequestOutput]:
    return [
        EmbeddingRequestOutput(
            next(request_ids), EmbeddingOutput(_to_list(output)), prompt, num_cached, finished=True
        )
        for output, prompt, num_cached in _list_results(job)
    ]


def build_classifications(
    job: PoolingJob, request_ids: Iterator[str]
) -> list[ClassificationRequestOutput]:
    return [
        ClassificationRequestOutput(
            next(request_ids), ClassificationOutput(_to_list(output)), prompt, num_cached, True
        )
        for output, prompt, num_cached in _list_results(job)
    ]


def build_tensors(
    job: PoolingJob, request_ids: Iterator[str]
) -> list[PoolingRequestOutput[PoolingOutput]]:
    return [
        PoolingRequestOutput(
            next(request_ids), PoolingOutput(_to_tensor(output)), prompt, num_cached, finished=True
        )
        for output, prompt, num_cached in _list_results(job)
    ]


def build_scores(job: PoolingJob, request_ids: Iterator[str]) -> list[ScoringRequestOutput]:
    """An output for each document. If its query ran on its own, the query's tokens come first."""
    results = _list_results(job)
    queries = results[: job.request.num_queries]
    documents = results[job.request.num_queries :]
    scores = compute_scores(job.request, job.outputs)
    outputs = []
    for index, (_, prompt, num_cached) in enumerate(documents):
        if queries:
            _, query, num_cached_of_query = queries[index % len(queries)]
            prompt = query + prompt
            num_cached += num_cached_of_query
        score = ScoringOutput(scores[index])
        outputs.append(ScoringRequestOutput(next(request_ids), score, prompt, num_cached, True))
    return outputs


def _list_results(job: PoolingJob) -> list[tuple[Array, list[int], int]]:
    """Each input's output, its token ids, and how many of those were cached."""
    return list(zip(job.outputs, job.request.prompts, job.num_cached_tokens, strict=True))


def _to_list(output: Array) -> list[float]:
    return array("f", output.data).tolist()


def _to_tensor(output: Array) -> Any:
    # Programs call torch's methods on the result. Nothing else makes the caller import it.
    import torch

    return torch.frombuffer(bytearray(output.data), dtype=torch.float32).view(output.shape)
