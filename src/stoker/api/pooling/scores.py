"""POST /score and /rerank, which score documents against queries."""

from starlette.datastructures import Headers
from starlette.responses import Response

from stoker.api.context import ServingContext
from stoker.api.pooling.encoding import encode_float
from stoker.api.pooling.protocol import (
    PairsRequest,
    RerankRequest,
    ScoringRequest,
    check_common_fields,
    list_texts,
)
from stoker.api.pooling.response import MAX_INLINE_CHARACTERS, MAX_INLINE_INPUTS, PoolingResponse
from stoker.api.wire import Json, json_response
from stoker.engine.client_input import convert
from stoker.engine.pooling.request import ProcessedPoolingRequest, ScoreRequest
from stoker.engine.pooling.scoring import compute_scores
from stoker.ipc.engine_messages import Array


def score(context: ServingContext, fields: Json, headers: Headers) -> PoolingResponse:
    body = convert(fields, ScoringRequest)
    check_common_fields(body, fields, headers)
    return _ScoreResponse(context, body, headers, *body.find_fields())


def rerank(context: ServingContext, fields: Json, headers: Headers) -> PoolingResponse:
    body = convert(fields, RerankRequest)
    check_common_fields(body, fields, headers)
    return _RerankResponse(context, body, headers)


class _ScoreResponse(PoolingResponse):
    """Writes a score for each document, in the order of the request."""

    id_prefix = "score"

    def __init__(
        self,
        context: ServingContext,
        body: PairsRequest,
        headers: Headers,
        queries_field: str,
        documents_field: str,
    ) -> None:
        super().__init__(context, body, headers)
        self._unprocessed = ScoreRequest(
            queries=list_texts(getattr(body, queries_field)),
            documents=list_texts(getattr(body, documents_field)),
            fields=body,
            queries_field=queries_field,
            documents_field=documents_field,
        )

    @property
    def is_small(self) -> bool:
        request = self._unprocessed
        documents = request.documents
        # A score template writes the query, and any variables, for every document.
        repeated = max(map(len, request.queries), default=0) + len(request.fields.instruction or "")
        return (
            len(documents) <= MAX_INLINE_INPUTS
            and not request.fields.chat_template_kwargs
            and repeated * len(documents) + sum(map(len, documents)) < MAX_INLINE_CHARACTERS
        )

    def process(self) -> ProcessedPoolingRequest:
        return self.processor.process_scores(self._unprocessed)

    def build_reply(self, outputs: list[Array]) -> Response:
        data = [
            {"index": index, "object": "score", "score": encode_float(value)}
            for index, value in enumerate(compute_scores(self.request, outputs))
        ]
        return json_response(self.build_envelope(data))


class _RerankResponse(_ScoreResponse):
    """Writes the best documents first. Those with equal scores keep their order."""

    def __init__(self, context: ServingContext, body: RerankRequest, headers: Headers) -> None:
        super().__init__(context, body, headers, "query", "documents")
        self._body = body

    def build_reply(self, outputs: list[Array]) -> Response:
        scores = compute_scores(self.request, outputs)
        ranking = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        results = []
        for index in ranking[: self._body.top_n or None]:
            result: Json = {"index": index, "relevance_score": encode_float(scores[index])}
            if self._body.return_documents:
                text = self._unprocessed.documents[index]
                result["document"] = {"text": text, "multi_modal": None}
            results.append(result)
        num_tokens = self.request.num_tokens
        return json_response(
            {
                "id": self.response_id,
                "model": self.model_name,
                "system_fingerprint": self.context.fingerprint,
                **self.context.label_reply(self.weight_version),
                "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
                "results": results,
            }
        )
