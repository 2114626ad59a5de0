"""The calls and the announced state with which a server is paused, put to sleep and updated."""

from typing import Literal

from msgspec import Struct

PauseMode = Literal["abort", "wait", "keep"]
MemoryTag = Literal["weights", "kv_cache"]

WEIGHTS_DISCARDED = "The weights were discarded by a sleep at level 2."


class ServingState(Struct, frozen=True):
    """Whether requests may run, and on which weights. The supervisor announces each change."""

    serial: int = 0  # Counts the changes.
    is_paused: bool = False
    is_switching: bool = False  # The workers are about to stop, for new weights or for a sleep.
    keeps_requests: bool = False  # In a pause, begun requests stand still instead of finishing.
    sleeping_tags: frozenset[MemoryTag] = frozenset()
    has_weights: bool = True
    weight_version: str = "default"
    num_aborts: int = 0  # When this grows, every request is aborted.
    num_cache_resets: int = 0  # Part of every request's cache salt.

    @property
    def is_sleeping(self) -> bool:
        """As in vLLM, a pause counts too."""
        return self.is_paused or bool(self.sleeping_tags)

    @property
    def holds_requests(self) -> bool:
        return self.is_sleeping or self.is_switching or not self.has_weights


class RequestsStopped(Struct):
    """Says that an API server runs no request, and starts none, under the state `serial`."""

    instance_id: int
    serial: int


class Pause(Struct):
    """Holds new requests, and returns once none runs."""

    mode: PauseMode
    clears_cache: bool


class Resume(Struct):
    """Ends a pause."""


class AbortAll(Struct):
    """Aborts every request, whether it runs or waits."""


class ResetPrefixCache(Struct):
    """Makes later requests miss all cached blocks."""


class Sleep(Struct):
    """Pauses, and gives memory back. It returns the bytes."""

    mode: PauseMode | None  # None leaves that of the pause which has begun.
    tags: frozenset[MemoryTag]
    discards_weights: bool = False


class WakeUp(Struct):
    """Wakes these tags, and resumes if no other sleeps. It returns whether none does."""

    tags: frozenset[MemoryTag]


class SetWeightVersion(Struct):
    """Gives the current weights another label."""

    label: str


class StartUpdate(Struct):
    """Begins to stage an update, in place of any other. It returns an UpdateStarted."""

    is_complete: bool  # If so, it takes no tensor from the current weights.


class UpdateStarted(Struct):
    """The result of a StartUpdate."""

    update_id: int
    last_folder: str  # From which weights were last loaded.


class BeginPart(Struct):
    """Says that a file is being written, without which the update fails. It returns the id."""

    update_id: int | None  # None means whichever update has been started.


class StagePart(Struct):
    """Carries the fd of the file that a BeginPart promised: safetensors, or else the HF config."""

    update_id: int
    is_config: bool = False
    name_prefix: str = ""  # As in `StagedFile`.


class FinishUpdate(Struct):
    """Loads the staged tensors and switches to them. It returns their label."""

    update_id: int | None
    label: str | None
    folder: str | None = None  # Where the tensors came from.


class CancelUpdate(Struct):
    """Drops the staged tensors."""

    update_id: int | None
