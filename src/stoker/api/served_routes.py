"""Which routes a model can serve, so that a request to another is told where to go."""

from stoker.engine.pooling.scoring import find_score_task
from stoker.errors import NotFound
from stoker.ipc.model_info import ModelInfo

_GENERATING_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_SCORING_ROUTES = ("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score")


def list_model_routes(model_info: ModelInfo) -> list[str]:
    """The routes that run this model, apart from /invocations and those below another's path."""
    pooling = model_info.pooling
    if pooling is None:
        return list(_GENERATING_ROUTES)
    routes = []
    if "embed" in pooling.tasks:
        routes.append("/v1/embeddings")
    if find_score_task(pooling):
        routes += _SCORING_ROUTES
    if "classify" in pooling.tasks:
        routes.append("/classify")
    return [*routes, "/pooling"]


def require_route(model_info: ModelInfo, path: str) -> None:
    """Raise `NotFound` unless the model can serve `path`, which is a route that runs a model."""
    routes = list_model_routes(model_info)
    if path.startswith((*routes, "/invocations")):
        return
    remedy = f"It serves {', '.join(routes)}."
    if pooling := model_info.pooling:
        kind = f"a pooling model for the task {pooling.tasks[0]}"
        if pooling.tasks[0] == "classify" and pooling.output_size > 1:
            kind += f", with {pooling.output_size} labels"
    else:
        kind = "a model that generates text"
        remedy += " For embeddings and scores, start a server with a pooling model."
    raise NotFound(f"The route {path[:200]} is not supported by {kind}.", remedy)
