"""Messages between the supervisor and the weight holders, workers and API servers."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct, field

from stoker.config import Config, ReplicaEndpoints, Secret
from stoker.ipc.call_messages import Announcement, AnnouncementApplied, Call, CallReply
from stoker.ipc.model_info import MemoryPlan, ModelInfo
from stoker.ipc.store_messages import LogMessage, OpenStore, StoreConfigured, StoreReport

Checksums = dict[str, bytes]  # By file path.

# The start of the error of a process that finds other files than the server started with.
FILES_CHANGED = "The model's files have changed since the server started"
KILLED_BY_SIGKILL = "was killed by SIGKILL"


class ShardChecksums(Struct, frozen=True):
    """The checksums that one rank computed for the weight files."""

    headers: Checksums = {}
    tensors: Checksums = {}  # Only of the values that this rank read.


class InFlightRange(Struct, frozen=True):
    """The positions of one sequence that a step was computing.

    The encoded names are keys of incident files.
    """

    request_id: int = field(name="id")
    start: int
    stop: int


class HeartbeatState(Struct, frozen=True):
    """A snapshot of a process's heartbeat."""

    progress_ticks: int = 0  # Advances with every small piece of work.
    phase: int = 0
    waiting_ticks: int = 0  # Advances while the process waits for other ranks.
    awaited_bounds: tuple[int, int] = (0, 0)  # The start and stop of `awaited_ranks`.

    @property
    def awaited_ranks(self) -> range:
        return range(*self.awaited_bounds)


ProcessRole = Literal[
    "supervisor", "API server", "weight holder", "worker", "store", "event publisher"
]
# These are metric label values, and appear in incident files. A "refusal" is a StokerError.
FailureKind = Literal[
    "refusal", "exception", "hang", "frozen", "out of memory", "killed", "crash", "unreachable"
]


class ProcessFailure(Struct, kw_only=True):
    """How a process died or hung. The encoded names are keys of incident files."""

    role: ProcessRole
    rank: int | None
    pid: int | None
    kind: FailureKind
    description: str = field(name="what")  # Completes the sentence "The worker ...".
    phase: str
    in_flight: list[InFlightRange]
    stack: str
    machine: str | None = None  # None means the supervisor's own.
    waiting_ranks: list[int] = field(default_factory=list, name="waiting")  # Blocked on this one.

    @property
    def is_external(self) -> bool:
        """Whether the likely cause is outside the server, such as an operator, not a request."""
        return self.kind in ("frozen", "killed", "unreachable")

    @property
    def leaves_cache_intact(self) -> bool:
        """Whether a worker showed no sign of a fault of its own, such as a stray write.

        One that has a stack was already crashing when it was killed. After a lack of memory, it is
        better to free the KV cache.
        """
        was_killed = self.description == KILLED_BY_SIGKILL and not self.stack
        return self.role == "worker" and (was_killed or self.kind == "frozen")

    @property
    def is_files_changed(self) -> bool:
        """Whether the process refused to start because the model's files had changed."""
        return self.kind == "refusal" and FILES_CHANGED in self.description


class RankPlacement(Struct, frozen=True):
    """Where a rank runs, and its share of that machine."""

    rank: int = 0
    local_world_size: int = 1  # The machine's cores and memory are divided among this many ranks.
    local_rank: int | None = None  # Which of those shares is this rank's. None if Ray chooses.
    address: str = "127.0.0.1"
    num_threads: int | None = None  # The CPUs that Ray has reserved for it.


class StartupInfo(Struct, tag=True):
    """The first message to every spawned process.

    For an API server, it carries the fds of the shared state and of the listening socket.
    """

    config: Config
    model_dirs: list[str]  # One for each of `config.models`.
    tokenizer_dir: str | None
    placement: RankPlacement = RankPlacement()
    is_restart: bool = False  # If so, the previous weight holder may not have freed the device yet.
    api_server_index: int = 0  # Stays the same when an API server is replaced.
    instance_id: int = 0  # Different for every API server process.
    model_checksums: Checksums = {}  # The small files that a weight holder must find unchanged.
    api_server_checksums: Checksums = {}  # The files that an API server must find unchanged.
    shard_checksums: ShardChecksums | None = None  # For a weight holder. None at the first load.


class FatalError(Struct, tag=True):
    """The error that ends a process. A StokerError explains itself, and has no traceback."""

    message: str
    traceback: str = ""
    is_usage_error: bool = False
    is_out_of_memory: bool = False


# To and from a weight holder.


class MemoryPlanned(Struct, tag=True):
    """The weight holder has checked the model's config and planned memory, and awaits weights."""

    model_info: ModelInfo
    plan: MemoryPlan
    is_on_host: bool = True  # False if the weights and the KV cache are on an accelerator.


class StagedFile(Struct, frozen=True):
    """A safetensors file of an update, which the supervisor keeps in anonymous memory."""

    path: str
    name_prefix: str = ""  # Of its tensors' names, for a module of sentence-transformers.


class UpdatedWeights(Struct, frozen=True):
    """Where the weights are after an update. Each tensor is in the last place that has it."""

    uses_checkpoint: bool  # Whether the first place is the checkpoint that the server started with.
    updates: list[list[StagedFile]]  # Oldest first.
    config_path: str | None = None  # The HF config of the last update that had one.


class LoadWeights(Struct, tag=True):
    """Tells a weight holder to load the weights, or only to check their headers."""

    model_dirs: list[str]
    check_only: bool = False
    models_without_weights: list[int] = []  # Indices into `model_dirs`. Only with `check_only`.
    plan: MemoryPlan | None = None  # The driver's, which all ranks of a worker group must share.
    updated: UpdatedWeights | None = None  # If set, it takes the place of the model's checkpoint.
    defers_device: bool = False  # If so, an accelerator gets the weights with the first worker.


class WeightsLoaded(Struct, tag=True):
    """The weight holder has loaded or checked its weights, and has these hashes of them."""

    kv_digest: bytes = b""  # Identifies this rank's blocks in the KV store.
    fingerprint: bytes = b""  # This rank's part of `AttachReplica.fingerprint`.
    shard_checksums: ShardChecksums = ShardChecksums()
    model_digest: bytes = b""  # This rank's part of `AttachReplica.model_digest`.
    used_paths: list[str] = []  # Of `LoadWeights.updated`: the staged files that are still needed.
    uses_checkpoint: bool = True  # And whether the checkpoint is.
    model_info: ModelInfo | None = None  # The tensors may have untied the head since the plan.


class ForkWorker(Struct, tag=True):
    """Tells a weight holder to fork a worker. Carries the fds of its channel and heartbeat."""

    generation: int  # Counts the starts of the worker group.
    adopts_cache: bool  # Whether it takes over the KV cache. If not, it gets an empty one.


class WorkerForked(Struct, tag=True):
    """The weight holder's answer to ForkWorker."""

    generation: int
    pid: int


class ForkSuccessor(Struct, tag=True):
    """Tells a weight holder to fork another, with no weights. It carries fds as ForkWorker does."""


class SuccessorForked(Struct, tag=True):
    """The first message of that fork, which has become the supervisor's child."""

    pid: int


class MeasureMemory(Struct, tag=True):
    """Asks a weight holder for a MemoryMeasured."""


class ReleaseMemory(Struct, tag=True):
    """Tells a weight holder to end its workers and free their memory, and then to measure again."""

    discards_weights: bool


class MemoryMeasured(Struct, tag=True):
    """The memory of a weight holder and all its descendants."""

    host_bytes: int  # Their proportional set size.
    device_bytes: int  # By the memory plan.


class ChildExited(Struct, tag=True):
    """A process that the weight holder forked has exited."""

    pid: int
    status: int  # Negative if a signal killed it.


# To and from a worker.


class Peer(StrEnum):
    """What the fd of a PassFd leads to: a process, or the shared memory of a group of ranks."""

    RANK = "rank"
    API_SERVER = "api_server"
    KV_STORE = "kv_store"
    EVENT_PUBLISHER = "event_publisher"
    TP_GROUP = "tp_group"
    EP_GROUP = "ep_group"


class PassFd(Struct, tag=True):
    """Carries the fd of a connection to another process, or of a group's shared memory."""

    peer: Peer
    peer_id: int = 0  # The rank, the API server's instance id, or for the publisher the replica.


class InitGroups(Struct, tag=True):
    """Tells a worker that it has all its connections to other ranks, and can form its groups."""

    kv_digests: list[bytes] = []  # `WeightsLoaded.kv_digest` of each rank in the worker group.
    num_ooms: int = 0  # Earlier out-of-memory deaths. Each halves max_num_batched_tokens.


class RendezvousSet(Struct, tag=True):
    """Sets a rendezvous key. The supervisor forwards it to every rank of the worker group."""

    key: str
    value: bytes


class WorkerReady(Struct, tag=True):
    """The worker has warmed up, and can take requests."""

    is_cache_kept: bool  # Whether its KV cache will outlive it.


# To and from an API server.


class ApiServerChecked(Struct, tag=True):
    """The API server has found the tokenizer, the chat template and the HTTP settings usable."""


class AttachReplica(Struct, tag=True):
    """Gives an API server a replica that is ready. Carries the fd of a connection to its driver.

    With no `pids` it has no fd either: the workers were stopped on purpose, and the next will have
    these hashes.
    """

    model_info: ModelInfo
    plan: MemoryPlan
    pids: list[int]  # Of the replica's workers, by rank.
    replica: int = 0
    fingerprint: str = ""  # A hash of the weights, the kernels and the settings that shape logits.
    model_digest: str = ""  # A hash of the weights, the config and the dtypes, on any machine.
    kv_digest: str = ""  # A hash of all that the replica's KV blocks depend on.


class ReplicaAttached(Struct, tag=True):
    """The API server's answer to AttachReplica."""


class WorkerLost(Struct, tag=True):
    """Tells an API server that a worker has failed, and that these replicas are restarting."""

    in_flight: list[InFlightRange]
    is_external: bool
    kind: str  # A FailureKind.
    replicas: tuple[int, ...] = (0,)
    rank: int = 0
    pid: int | None = None  # None if the worker had not started.
    # Whether new workers start at once with the KV cache, so that requests should wait for them.
    resumes_soon: bool = False


class RecoveryReport(Struct, tag="Judged"):
    """An API server's answer to WorkerLost: what it did with that worker's requests.

    The tag and the encoded names are part of incident files.
    """

    num_resumed: int = field(name="resumed")
    num_suspects: int = field(name="suspects")  # Resumed requests that will run in isolation.
    rejected_poison: bool = field(name="convicted")
    made_progress: bool = field(
        name="advanced"
    )  # Whether any request advanced under the lost worker.
    narrowed_suspects: bool = field(
        name="narrowed"
    )  # Whether this death helps to find a poison request.


class Drain(Struct, tag=True):
    """Tells an API server to refuse new requests, fail the rest after `seconds`, and exit."""

    seconds: float
    reason: str  # The error message for the requests that do not finish.
    delay_seconds: float = 0  # The first part of `seconds`, in which only readiness fails.


# From the publisher of KV cache events.


class PublisherReady(Struct, tag=True):
    """The publisher has opened its sockets, at these addresses."""

    endpoints: tuple[ReplicaEndpoints, ...]


class ApiKeys(Struct, tag=True, frozen=True):
    """The keys that an API server must accept from now on."""

    keys: tuple[Secret, ...]
    is_stale: bool = False  # Whether the key file cannot be used, so these are its last good keys.


ToWeightHolder = LoadWeights | ForkWorker | ForkSuccessor | MeasureMemory | ReleaseMemory
ToWorker = PassFd | InitGroups | RendezvousSet
ToApiServer = ApiKeys | AttachReplica | WorkerLost | Drain | StoreReport | CallReply | Announcement
ToChild = StartupInfo | ToWeightHolder | ToWorker | ToApiServer | OpenStore

FromWeightHolder = (
    MemoryPlanned | WeightsLoaded | WorkerForked | SuccessorForked | MemoryMeasured | ChildExited
)
FromWorker = RendezvousSet | WorkerReady
FromApiServer = ApiServerChecked | ReplicaAttached | RecoveryReport | Call | AnnouncementApplied
FromStoreProcess = StoreReport | StoreConfigured | LogMessage
ToSupervisor = (
    FatalError | FromWeightHolder | FromWorker | FromApiServer | FromStoreProcess | PublisherReady
)
