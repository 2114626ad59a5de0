"""The queries and bodies of the routes for training loops. The engine checks their values."""

from typing import Any, Literal

from stoker.engine.client_input import ClientInput


class SleepQuery(ClientInput):
    """The query of /sleep."""

    level: int = 1
    mode: str = "abort"


class WakeUpQuery(ClientInput):
    """The query of /wake_up. `tags` may be repeated."""

    tags: list[str] | None = None


class PauseQuery(ClientInput):
    """The query of /pause."""

    mode: str = "abort"
    clear_cache: bool = True


class WorldSizeQuery(ClientInput):
    """The query of /get_world_size."""

    include_dp: bool = True


class ServerInfoQuery(ClientInput):
    """The query of /server_info."""

    config_format: Literal["text", "json"] = "text"


class AbortRequest(ClientInput):
    """The body of /abort_requests."""

    request_ids: list[str] = []


class InitTransferRequest(ClientInput):
    """The body of /init_weight_transfer_engine."""

    init_info: dict[str, Any]


class StartUpdateRequest(ClientInput):
    """The body of /start_weight_update, which may be left out."""

    is_checkpoint_format: bool = True


class UpdateWeightsRequest(ClientInput):
    """The JSON body of /update_weights."""

    update_info: dict[str, Any]


class FinishUpdateRequest(ClientInput):
    """The body of /finish_weight_update, which may be left out."""

    weight_version: str | None = None


class VersionRequest(ClientInput):
    """The body of /update_weight_version."""

    new_version: str


class RpcRequest(ClientInput):
    """The body of /collective_rpc."""

    method: str
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
