"""POST /v1/embeddings, /pooling and /classify, which give a result for each input."""

import json
from typing import ClassVar

from starlette.datastructures import Headers
from starlette.responses import Response

from stoker.api.context import ServingContext
from stoker.api.pooling.encoding import encode_bytes, encode_floats, to_numpy
from stoker.api.pooling.protocol import (
    EmbeddingRequest,
    InputsRequest,
    PoolingTaskRequest,
    check_common_fields,
)
from stoker.api.pooling.response import MAX_INLINE_CHARACTERS, MAX_INLINE_INPUTS, PoolingResponse
from stoker.api.wire import Json, json_response
from stoker.config import PoolingTask
from stoker.engine.chat.renderer import Conversation
from stoker.engine.client_input import convert
from stoker.engine.pooling.request import PoolingRequest, ProcessedPoolingRequest
from stoker.errors import RequestError
from stoker.ipc.engine_messages import Array

MAX_TOKEN_VALUES = 1 << 23  # In the reply of a token task: about 100 MB of JSON.


def create_embedding(context: ServingContext, fields: Json, headers: Headers) -> PoolingResponse:
    body = convert(fields, EmbeddingRequest)
    check_common_fields(body, fields, headers)
    return _EmbeddingResponse(context, body, headers, "embed")


def create_pooling(context: ServingContext, fields: Json, headers: Headers) -> PoolingResponse:
    body = convert(fields, PoolingTaskRequest)
    check_common_fields(body, fields, headers)
    return _TaskResponse(context, body, headers, body.task)


def classify(context: ServingContext, fields: Json, headers: Headers) -> PoolingResponse:
    body = convert(fields, InputsRequest)
    check_common_fields(body, fields, headers)
    return _ClassificationResponse(context, body, headers, "classify")


class _InputsResponse(PoolingResponse):
    """Runs one task on each input of a body."""

    def __init__(
        self,
        context: ServingContext,
        body: InputsRequest,
        headers: Headers,
        task: PoolingTask | None,
    ) -> None:
        super().__init__(context, body, headers)
        self._unprocessed = PoolingRequest(
            inputs=body.parse_inputs(),
            task=task,
            fields=body,
            add_special_tokens=body.add_special_tokens,
            input_field=body.input_field,
        )

    @property
    def is_small(self) -> bool:
        inputs = self._unprocessed.inputs
        if len(inputs) > MAX_INLINE_INPUTS:
            return False
        # A conversation is left out, and so goes to a thread: it may bring its own template.
        sizes = [len(each) for each in inputs if not isinstance(each, Conversation)]
        return len(sizes) == len(inputs) and sum(sizes) < MAX_INLINE_CHARACTERS

    def process(self) -> ProcessedPoolingRequest:
        return self.processor.process(self._unprocessed)


class _EmbeddingResponse(_InputsResponse):
    """Writes each output in the request's `encoding_format`."""

    id_prefix = "embd"
    item_object: ClassVar[str] = "embedding"
    item_key: ClassVar[str] = "embedding"

    def __init__(
        self,
        context: ServingContext,
        body: EmbeddingRequest,
        headers: Headers,
        task: PoolingTask | None,
    ) -> None:
        super().__init__(context, body, headers, task)
        self._body = body

    def build_reply(self, outputs: list[Array]) -> Response:
        body = self._body
        if body.encoding_format == "float":
            return self._build_json(list(map(encode_floats, outputs)))
        chunks = [encode_bytes(output, body.embed_dtype, body.endianness) for output in outputs]
        if body.encoding_format == "base64":
            return self._build_json(list(chunks))  # JSON has bytes as base64.
        reply = Response(b"".join(chunks), media_type="application/octet-stream")
        if body.encoding_format == "bytes":
            reply.headers["metadata"] = json.dumps(self._describe_chunks(chunks, outputs))
        return reply

    def _build_json(self, values: list[object]) -> Response:
        data = [
            {"index": index, "object": self.item_object, self.item_key: value}
            for index, value in enumerate(values)
        ]
        return json_response(self.build_envelope(data))

    def _describe_chunks(self, chunks: list[bytes], outputs: list[Array]) -> Json:
        """Where each output is in a binary body."""
        data: list[Json] = []
        start = 0
        for index, (chunk, output) in enumerate(zip(chunks, outputs, strict=True)):
            data.append(
                {
                    "index": index,
                    "embed_dtype": self._body.embed_dtype,
                    "endianness": self._body.endianness,
                    "start": start,
                    "end": start + len(chunk),
                    "shape": output.shape,
                }
            )
            start += len(chunk)
        return self.build_envelope(data)


class _TaskResponse(_EmbeddingResponse):
    """Writes the outputs of any task. A token task's have a row for each token."""

    id_prefix = "pooling"
    item_object = "pooling"
    item_key = "data"

    def process(self) -> ProcessedPoolingRequest:
        request = super().process()
        pooling = request.pooling_per_prompt[0]
        if pooling.task in ("token_embed", "token_classify"):
            size = pooling.dimensions or self.processor.info.output_size
            if request.num_tokens * size > MAX_TOKEN_VALUES:
                raise RequestError(
                    f"The reply would hold {size:,} values for each of {request.num_tokens:,} "
                    f"tokens, and the limit is {MAX_TOKEN_VALUES:,} values.",
                    f"Send at most {MAX_TOKEN_VALUES // size:,} tokens in a request.",
                    param=self._body.input_field,
                )
        return request


class _ClassificationResponse(_InputsResponse):
    """Writes each input's probabilities, and the label of the largest."""

    id_prefix = "classify"

    def build_reply(self, outputs: list[Array]) -> Response:
        labels = self.processor.info.labels
        data = [
            {
                "index": index,
                "label": labels[to_numpy(output).argmax()] if labels else None,
                "probs": encode_floats(output),
                "num_classes": output.shape[-1],
            }
            for index, output in enumerate(outputs)
        ]
        return json_response(self.build_envelope(data))
