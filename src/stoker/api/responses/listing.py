"""Lists the input items of a response, one page at a time."""

from typing import Annotated, Literal

import msgspec

from stoker.api.responses.stored_items import item_id
from stoker.api.wire import Json
from stoker.engine.client_input import ClientInput, convert
from stoker.errors import NotFound


class InputItemsQuery(ClientInput, kw_only=True):
    """The query parameters that select a page."""

    after: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class _ItemId(msgspec.Struct):
    """A stored item's id, which is read without decoding the rest of the item."""

    id: msgspec.Raw = msgspec.Raw(b"null")


def list_input_items(input_lines: bytes, response_id: str, parameters: dict[str, str]) -> Json:
    """Return one page of items. They include those of the responses that this one continues."""
    query = convert(parameters, InputItemsQuery)
    by_id: dict[str, bytes] = {}
    for index, line in enumerate(input_lines.splitlines()):
        raw = bytes(msgspec.json.decode(line, type=_ItemId).id)
        given = msgspec.json.decode(raw) if raw.startswith(b'"') else None
        # An id is a page's cursor, so every item needs one of its own.
        if not given or given in by_id:
            given = item_id("in", response_id, index)
        by_id[given] = line
    ids = list(by_id) if query.order == "asc" else list(reversed(by_id))
    if query.after is not None:
        if query.after not in by_id:
            raise NotFound(f"The response has no input item `{query.after[:200]}`.", param="after")
        ids = ids[ids.index(query.after) + 1 :]
    page = ids[: query.limit]
    return {
        "object": "list",
        "data": [_expand_item(msgspec.json.decode(by_id[each])) | {"id": each} for each in page],
        "first_id": page[0] if page else "",
        "last_id": page[-1] if page else "",
        "has_more": len(ids) > query.limit,
    }


def _expand_item(item: Json) -> Json:
    """Fill in the fields of an item that a request may leave out or abbreviate."""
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
