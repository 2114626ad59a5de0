"""The control messages between the supervisor and its children."""

from typing import Literal

from msgspec import Struct

from stoker.config import Config, StoreConfig
from stoker.messages import MemoryPlan, ModelFacts, StoreReport

Checksums = dict[str, bytes]  # By the path of a file.

# Begins the error of a process that finds other files than the server started with.
FILES_CHANGED = "The model's files have changed since the server started"


class ShardChecksums(Struct, frozen=True):
    """What a rank found in the safetensors files."""

    headers: Checksums = {}
    tensors: Checksums = {}  # Of the values that it read.


class InFlight(Struct, frozen=True):
    """Positions of one sequence that a step was computing."""

    id: int
    start: int
    stop: int


class Vitals(Struct, frozen=True):
    count: int = 0  # Moves with every small piece of work.
    phase: int = 0
    patience: int = 0  # Moves while it waits for other ranks.
    awaited: tuple[int, int] = (0, 0)  # Which, as a range.


Role = Literal["supervisor", "front", "weight holder", "worker", "store"]
Kind = Literal[
    "refusal", "exception", "hang", "frozen", "out of memory", "killed", "crash", "unreachable"
]


class Failure(Struct, kw_only=True):
    role: Role
    rank: int | None
    pid: int | None
    kind: Kind
    what: str  # Completes "The worker ...".
    phase: str
    in_flight: list[InFlight]
    stack: str
    machine: str | None = None  # None: this one.
    waiting: list[int] = []  # Other ranks, which were only waiting.

    @property
    def from_outside(self) -> bool:
        """Whether it looks like an operator's act, and not like the work of a request."""
        return self.kind in ("frozen", "killed", "unreachable")

    @property
    def files_changed(self) -> bool:
        return self.kind == "refusal" and FILES_CHANGED in self.what


class Post(Struct, frozen=True):
    """Where a rank runs."""

    rank: int = 0
    neighbours: int = 1  # The machine is divided among this many.
    index: int | None = None  # Which part is this rank's, if we choose that.
    address: str = "127.0.0.1"
    threads: int | None = None  # What a cluster has set aside for it.


class Start(Struct, tag=True):
    """For a front, the listening socket and the fronts' common memory travel with this message."""

    config: Config
    folders: list[str]  # Of `config.models`.
    tokenizer_folder: str | None
    post: Post = Post()
    again: bool = False  # A holder's predecessor may not have let go of its device yet.
    seat: int = 0  # Which of the fronts. A successor has the same.
    serial: int = 0  # Of a front. No other ever has the same.
    model_files: Checksums = {}  # The small files that a holder must find.
    front_files: Checksums = {}  # And those that a front must find.
    shards: ShardChecksums | None = None  # For a holder, unless this is the first load.


class Failed(Struct, tag=True):
    """Last words. Without a traceback they are a refusal that explains itself."""

    text: str
    traceback: str = ""
    usage: bool = False
    out_of_memory: bool = False


# With the holder of the weights.


class Planned(Struct, tag=True):
    facts: ModelFacts
    plan: MemoryPlan


class Load(Struct, tag=True):
    folders: list[str]
    only_check: bool = False
    absent: list[int] = []  # With `only_check`: the indices of the folders that have no weights.
    plan: MemoryPlan | None = None  # The leader's, which all ranks that step together must share.


class Loaded(Struct, tag=True):
    digest: bytes = b""  # The identity of this rank's blocks in the KV store.
    fingerprint: bytes = b""  # This rank's part of `Attach.fingerprint`.
    shards: ShardChecksums = ShardChecksums()
    model_digest: bytes = b""  # This rank's part of `Attach.model_digest`.


class Fork(Struct, tag=True):
    """The new worker's channel and pulse travel with this message."""

    serial: int


class Forked(Struct, tag=True):
    serial: int
    pid: int


class Exited(Struct, tag=True):
    pid: int
    status: int  # Negative: a signal.


# With a worker.


class Wire(Struct, tag=True):
    """A connection travels with this message, or the memory of a group."""

    to: Literal["rank", "front", "store", "team", "everyone"]
    number: int = 0  # The rank, or the front's serial.


class Meet(Struct, tag=True):
    """All wires to other ranks have come."""

    digests: list[bytes] = []  # Of all ranks that step together, as they were loaded.
    shortages: int = 0  # Of memory, that have ended their workers. Each halves the steps.


class Announce(Struct, tag=True):
    """Passed on to every rank that steps with the sender."""

    key: str
    value: bytes


class Ready(Struct, tag=True):
    pass


# With a front.


class Checked(Struct, tag=True):
    """The tokenizer, the template and the HTTP settings are usable."""


class Attach(Struct, tag=True):
    """A connection to the replica's leader travels with this message."""

    facts: ModelFacts
    plan: MemoryPlan
    pids: list[int]  # By rank.
    replica: int = 0
    fingerprint: str = ""  # Of the weights, the kernels and the settings that shape the logits.
    model_digest: str = ""  # Of the weights, the config and the dtypes, on any machine.


class Serving(Struct, tag=True):
    pass


class Lost(Struct, tag=True):
    """A worker has gone, and its replicas are starting again."""

    in_flight: list[InFlight]
    from_outside: bool
    kind: str  # Of failure: a word such as "hang" or "killed".
    replicas: tuple[int, ...] = (0,)
    rank: int = 0
    pid: int | None = None  # None: the worker had not come up.


class Judged(Struct, tag=True):
    resumed: int
    suspects: int
    convicted: bool
    advanced: bool  # Whether any request got further under the lost worker.
    narrowed: bool


class Drain(Struct, tag=True):
    """Take no more work, end what is left after `seconds` with `reason`, and exit."""

    seconds: float
    reason: str


# With the store.


class OpenStore(Struct, tag=True):
    settings: StoreConfig
    spare: int  # Memory that the plan leaves for it.
    so_far: StoreReport  # Of its predecessors.


class Settled(Struct, tag=True):
    """The settings, now that their file has answered."""

    settings: StoreConfig


class Note(Struct, tag=True):
    """A line for the log, from a process that has none."""

    level: int
    text: str


ToChild = (
    (Start | Load | Fork | Wire | Meet | Announce)
    | (Attach | Lost | Drain)
    | (OpenStore | StoreReport)
)
ToSupervisor = (
    (Failed | Planned | Loaded | Forked | Exited | Announce | Ready)
    | (Checked | Serving | Judged)
    | (StoreReport | Settled | Note)
)
