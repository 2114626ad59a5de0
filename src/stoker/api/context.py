"""The state that every HTTP route is given."""

from dataclasses import dataclass
from typing import Self

from stoker.api.body import BodyReader
from stoker.api.responses.store import ResponseStore
from stoker.engine.context import EngineContext
from stoker.errors import NotFound


@dataclass(frozen=True)
class ServingContext(EngineContext):
    """The engine's context, plus what only HTTP needs: stored responses and the body reader."""

    responses: ResponseStore
    bodies: BodyReader

    @classmethod
    def from_engine_context(cls, context: EngineContext) -> Self:
        return cls(
            context.config,
            context.engine,
            context.renderer,
            context.multimodal,
            context.api_server_digest,
            responses=ResponseStore(context.engine.shared_state, context.config.http),
            bodies=BodyReader(),
        )

    def check_model(self, name: str) -> None:
        """Raise `NotFound` if a request names a model that this server does not serve."""
        names = self.config.served_model_names
        if name and name not in names and self.config.http.check_model_name:
            raise NotFound(
                f"The model `{name[:200]}` does not exist.",
                f"This server has {', '.join(names)}.",
                param="model",
            )
