"""Checks a pooling request's options, and fills in the model's defaults."""

from stoker import checks
from stoker.config import PoolingTask
from stoker.engine.pooling.request import PoolingFields
from stoker.engine.pooling.tokenizing import LengthLimit
from stoker.errors import RequestError
from stoker.ipc.engine_messages import ResolvedPooling
from stoker.ipc.model_info import PoolingInfo

_EMBEDDING_TASKS = ("embed", "token_embed")


def resolve_pooling(info: PoolingInfo, task: PoolingTask, fields: PoolingFields) -> ResolvedPooling:
    if task not in info.tasks:
        raise RequestError(
            f"This model does not have the task {checks.short_repr(task)}.",
            f"Its tasks are {', '.join(info.tasks)}.",
            param="task",
        )
    use_activation = info.use_activation if fields.use_activation is None else fields.use_activation
    dimensions = _resolve_dimensions(info, task, fields.dimensions)
    return ResolvedPooling(task=task, use_activation=use_activation, dimensions=dimensions)


def resolve_limit(max_model_len: int, fields: PoolingFields) -> LengthLimit:
    truncate_to = fields.truncate_prompt_tokens
    if truncate_to is None:
        return LengthLimit(max_model_len, None)
    if truncate_to == -1:
        return LengthLimit(max_model_len, fields.truncation_side)
    checks.require_range("truncate_prompt_tokens", truncate_to, 1, max_model_len)
    return LengthLimit(truncate_to, fields.truncation_side)


def resolve_prompt(info: PoolingInfo, name: str | None) -> str:
    """The text that sentence-transformers would put before each input."""
    if name is None:
        return info.prompts.get(info.default_prompt_name or "", "")
    if name and name not in info.prompts:
        raise RequestError(
            f"This model has no prompt named {checks.short_repr(name)}.",
            f"It has {', '.join(info.prompts)}." if info.prompts else "It has none: leave it out.",
            param="prompt_name",
        )
    return info.prompts.get(name, "")


def _resolve_dimensions(info: PoolingInfo, task: PoolingTask, dimensions: int | None) -> int | None:
    if dimensions is None:
        return info.dimensions if task in _EMBEDDING_TASKS else None
    if task not in _EMBEDDING_TASKS:
        raise RequestError(f"dimensions does not apply to the task {task}.", param="dimensions")
    checks.require_range("dimensions", dimensions, 1, info.output_size)
    if dimensions in (info.output_size, info.dimensions):
        return dimensions  # Some clients always send the size that their index has.
    if info.matryoshka_dimensions is None:
        raise RequestError(
            f"dimensions must be {info.output_size}, since this model is not declared to have "
            "Matryoshka embeddings, which can be cut.",
            "If it has them, start the server with --hf-overrides '{\"is_matryoshka\": true}'.",
            param="dimensions",
        )
    if info.matryoshka_dimensions and dimensions not in info.matryoshka_dimensions:
        allowed = ", ".join(map(str, info.matryoshka_dimensions))
        raise RequestError(
            f"dimensions must be one of {allowed}, not {dimensions}.", param="dimensions"
        )
    return dimensions
