"""The protocol through which a worker's loop drives an engine core, and what all cores share."""

import logging
from collections.abc import Callable, Iterator
from typing import Protocol

from stoker.ipc.engine_messages import (
    AbortRequests,
    EngineCoreOutput,
    EngineCoreRequest,
    SchedulerStats,
    ToEngineCore,
)
from stoker.ipc.lora_messages import AdapterPart, FetchAdapterPart
from stoker.scheduler.block_pool import BlockPool
from stoker.worker.kv_connector.scheduler import KVConnectorScheduler

log = logging.getLogger(__name__)

WARM_UP_REQUEST_ID = -1


class Core(Protocol):
    """One replica's scheduler and model runner: a decoder's, or a text encoder's."""

    kv_connector: KVConnectorScheduler | None
    # If set, it is called with the ids of the running requests before each step is computed.
    on_scheduled: Callable[[list[int]], None] | None = None
    # Asks an API server for a part of an adapter. Without it, no request may have one.
    fetch_adapter_part: Callable[[FetchAdapterPart], None] | None = None

    @property
    def has_requests(self) -> bool: ...

    @property
    def request_ids(self) -> list[int]:
        """Of all unfinished requests."""

    @property
    def running_ids(self) -> list[int]:
        """Of the requests that the metrics count as running."""

    @property
    def idle_timeout(self) -> float:
        """For how many seconds there is nothing to do, unless a message comes."""

    @property
    def block_pools(self) -> list[BlockPool]:
        """One for each KV cache group. A text encoder has none."""
        return []

    def handle_message(self, message: ToEngineCore) -> None:
        """Handle a message from an API server."""
        if isinstance(message, AbortRequests):
            self.abort_requests(message.request_ids)
        elif isinstance(message, AdapterPart):
            self.load_adapter_part(message)
        else:
            self.add_request(message)

    def add_request(self, request: EngineCoreRequest) -> None: ...

    def abort_requests(self, request_ids: list[int]) -> None:
        """Finish these requests with no output. Unknown ids are ignored."""

    def load_adapter_part(self, part: AdapterPart) -> None:
        """Take the answer to `fetch_adapter_part`. A core without LoRA never asks."""
        raise TypeError("This engine core has no LoRA slots.")

    def warm_up(self) -> None:
        """Compute one token, so that a model that cannot run fails at start-up."""

    def lower_token_budget(self, num_tokens: int) -> bool:
        """Limit steps to this many tokens, or the model's minimum. False if that is no lower."""

    def step(self) -> Iterator[list[EngineCoreOutput]]:
        """Schedule and run one step, and yield each list of outputs as soon as it is ready."""

    def idle(self) -> None:
        """Use a turn without requests."""

    def make_stats(self) -> SchedulerStats:
        """The scheduler's statistics since the last call."""


def log_lowered_budget(num_tokens: int, limit: int) -> None:
    log.warning(
        "A step of %d tokens ran out of device memory, so steps now take at most %d. "
        "Lower --gpu-memory-utilization to leave them more.",
        num_tokens,
        limit,
    )
