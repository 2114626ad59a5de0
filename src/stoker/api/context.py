"""The state that every HTTP route is given."""

from dataclasses import dataclass
from typing import Self

from stoker.api.body import BodyReader
from stoker.api.responses.background import BackgroundResponses
from stoker.api.responses.event_log import map_log_tables
from stoker.api.responses.store import ResponseStore
from stoker.engine.context import EngineContext
from stoker.engine.lora.adapter import Adapter
from stoker.engine.training.weight_transfer import WeightTransfer
from stoker.errors import NotFound


@dataclass(frozen=True)
class ServingContext(EngineContext):
    """The engine's context, plus what only HTTP needs: stored responses and the body reader."""

    responses: ResponseStore
    background: BackgroundResponses
    bodies: BodyReader
    weight_transfer: WeightTransfer

    @classmethod
    def from_engine_context(cls, context: EngineContext) -> Self:
        shared_state = context.engine.shared_state
        log_tables = map_log_tables(shared_state)
        responses = ResponseStore(shared_state, context.config.http)
        return cls(
            context.config,
            context.engine,
            context.renderer,
            context.multimodal,
            context.api_server_digest,
            responses=responses,
            background=BackgroundResponses(
                log_tables, shared_state.api_server_index, responses, context.engine.tenants
            ),
            bodies=BodyReader(),
            weight_transfer=WeightTransfer(context.engine.training, context.config.parallel),
        )

    def label_reply(self, weight_version: str) -> dict[str, str]:
        """The field that says which weights made a reply. Only development mode can change them."""
        return {"weight_version": weight_version} if self.config.http.dev_mode else {}

    def check_model(self, name: str) -> Adapter | None:
        """Return the adapter that a request names, or None for the base model.

        Raises `NotFound` if the server has neither under that name.
        """
        adapters = self.engine.adapters.by_name
        if adapter := adapters.get(name):
            return adapter
        names = self.config.served_model_names
        if name and name not in names and self.config.http.check_model_name:
            others = ", and the adapters that /v1/models lists" if adapters else ""
            raise NotFound(
                f"The model `{name[:200]}` does not exist.",
                f"This server has {', '.join(names)}{others}.",
                param="model",
            )
        return None
