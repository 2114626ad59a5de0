"""What every route needs."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stoker.api.body import Bodies
from stoker.api.chat_prompt import ChatPrompter
from stoker.api.responses.store import Store
from stoker.config import Config
from stoker.engine.engine import Engine
from stoker.engine.fingerprint import system_fingerprint
from stoker.errors import NotFound

if TYPE_CHECKING:
    from stoker.media.images import Images


@dataclass(frozen=True)
class Service:
    config: Config
    engine: Engine
    prompter: ChatPrompter
    responses: Store
    images: "Images | None" = None
    bodies: Bodies = field(default_factory=Bodies)
    front_digest: bytes = b""  # This process's part of the fingerprint.

    @property
    def fingerprint(self) -> str:
        """The `system_fingerprint` of replies."""
        replicas = (attach for attach, _ in self.engine.incidents.replicas.values())
        return system_fingerprint(self.front_digest, replicas)

    def check_model(self, name: str) -> None:
        names = self.config.served_names
        if name and name not in names and self.config.http.check_model_name:
            raise NotFound(
                f"The model `{name[:200]}` does not exist.",
                f"This server has {', '.join(names)}.",
                param="model",
            )
