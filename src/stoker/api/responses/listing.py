"""The input items of a stored response, a page at a time."""

from typing import Annotated, Literal

import msgspec

from stoker.api.body import convert
from stoker.api.responses.recall import item_id
from stoker.api.responses.store import Store
from stoker.api.wire import Json
from stoker.engine.request import ClientInput
from stoker.errors import NotFound


class Query(ClientInput, kw_only=True):
    after: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class _Identified(msgspec.Struct):
    id: msgspec.Raw = msgspec.Raw(b"null")


def list_inputs(store: Store, name: str, parameters: dict[str, str]) -> Json:
    """They include the inputs and outputs of the responses that it continues."""
    query = convert(parameters, Query)
    header = store.check(name, "response_id")
    lines = store.read(name, "response_id", 0, header.inputs_end).splitlines()
    by_id: dict[str, bytes] = {}
    for index, line in enumerate(lines):
        raw = bytes(msgspec.json.decode(line, type=_Identified).id)
        given = msgspec.json.decode(raw) if raw.startswith(b'"') else None
        # An id is a page's cursor, so every item needs one of its own.
        by_id[given if given and given not in by_id else item_id("in", name, index)] = line
    ids = list(by_id) if query.order == "asc" else list(reversed(by_id))
    if query.after is not None:
        if query.after not in by_id:
            raise NotFound(f"The response has no input item `{query.after[:200]}`.", param="after")
        ids = ids[ids.index(query.after) + 1 :]
    page = ids[: query.limit]
    return {
        "object": "list",
        "data": [_listed(msgspec.json.decode(by_id[each])) | {"id": each} for each in page],
        "first_id": page[0] if page else "",
        "last_id": page[-1] if page else "",
        "has_more": len(ids) > query.limit,
    }


def _listed(item: Json) -> Json:
    """An item in full, where a request may use a short form."""
    kind = item.get("type") or "message"
    item = item | {"type": kind, "status": item.get("status") or "completed"}
    if kind == "message":
        if isinstance(content := item.get("content") or [], str):
            part_type = "output_text" if item["role"] == "assistant" else "input_text"
            content = [{"type": part_type, "text": content}]
        item["content"] = [
            {"annotations": []} | part if part.get("type") == "output_text" else part
            for part in content
        ]
    return item
