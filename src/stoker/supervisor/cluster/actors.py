"""All that we ask of Ray: an actor for each rank, in a placement group for each replica."""

import logging
import os
import socket
import threading
import time
from concurrent.futures import Future
from typing import Any

from stoker import __version__
from stoker.config import Config, DeviceConfig
from stoker.control import Post
from stoker.errors import StokerError, UsageError
from stoker.supervisor.cluster.agent import Agent
from stoker.supervisor.cluster.handshake import SECONDS, Address

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError:
    raise UsageError("Ray is not installed.", "Run: pip install 'stoker[ray]'") from None

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 10  # Before we say what we are waiting for.
RETRY_SECONDS = 3
_START_ONE = "Start one with `ray start --head`, and give its address in RAY_ADDRESS."


class StokerRank:
    def start(self, key: bytes, rank: int) -> tuple[str, Address, float]:
        self._agent = Agent(ray.util.get_node_ip_address(), key, rank)
        node = ray.get_runtime_context().get_node_id()
        cores = next(each["Resources"]["CPU"] for each in ray.nodes() if each["NodeID"] == node)
        return __version__, self._agent.address, cores


class Actors:
    def __init__(self, config: Config, key: bytes) -> None:
        connect()
        self._key, self._layout = key, config.parallel
        nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        self._cores = config.device.threads or cores_for_each(self._layout.ranks, nodes)
        # Ray then shows each actor only its own.
        self._cards = cards_for_each(config.device, ray.cluster_resources())
        bundles = [{"CPU": float(self._cores)} | self._cards] * self._layout.replica_ranks
        self._groups = [ray.util.placement_group(bundles, "PACK") for _ in range(self._layout.data)]
        self._actors: dict[int, Any] = {}
        self._placing: dict[int, Future[tuple[Address, Post]]] = {}

    def place(self, rank: int) -> tuple[Address, Post] | None:
        """A new agent's address, or None until Ray has found room for it."""
        if rank not in self._placing:
            # Any call to Ray may wait on its head, and the other ranks must stay supervised.
            future = self._placing[rank] = Future[tuple[Address, Post]]()
            threading.Thread(target=self._place, args=[rank, future], daemon=True).start()
        return self._placing.pop(rank).result() if self._placing[rank].done() else None

    def close(self) -> None:
        disconnect()

    def _place(self, rank: int, future: Future[tuple[Address, Post]]) -> None:
        again = rank in self._actors
        while not future.done():
            try:
                future.set_result(self._start(rank))
            except Exception as error:
                if not again:
                    future.set_exception(error)
                    return
                # Ray may try a node that it does not yet know to be dead.
                log.warning("%s Trying again in %d s.", str(error).splitlines()[0], RETRY_SECONDS)
                time.sleep(RETRY_SECONDS)

    def _start(self, rank: int) -> tuple[Address, Post]:
        if old := self._actors.get(rank):
            ray.kill(old)
        replica, index = divmod(rank, self._layout.replica_ranks)
        strategy = PlacementGroupSchedulingStrategy(self._groups[replica], index)
        kind = ray.remote(StokerRank).options(
            num_cpus=self._cores,
            num_gpus=self._cards.get("GPU", 0),
            resources={name: count for name, count in self._cards.items() if name != "GPU"},
            scheduling_strategy=strategy,
        )
        actor: Any = kind.remote()
        self._actors[rank] = actor
        answer = actor.start.remote(self._key, rank)
        if not ray.wait([answer], timeout=PATIENCE_SECONDS)[0]:
            wanted = f"{self._cores} free CPUs" + "".join(f" and one {n}" for n in self._cards)
            log.warning("Rank %d waits for a Ray node with %s", rank, wanted)
        try:
            version, address, cores = ray.get(answer)
        except ray.exceptions.RayError as error:
            raise StokerError(
                f"Ray could not start rank {rank}: {str(error).strip().splitlines()[-1]}",
                f"Every node needs Stoker {__version__}, in the Python that runs Ray.",
            ) from None
        if version != __version__:
            raise StokerError(
                f"The Ray node {address[0]} has Stoker {version}, and this is {__version__}.",
                "Install the same version on every node.",
            )
        neighbours = max(1, int(cores) // self._cores)
        return address, Post(rank, neighbours, address=address[0], threads=self._cores)


def cores_for_each(ranks: int, nodes: list[int]) -> int:
    """The most with which all ranks fit. If none will do, an autoscaler may yet add nodes."""
    counts = range(1, max(nodes, default=0) + 1)
    return max((n for n in counts if sum(cores // n for cores in nodes) >= ranks), default=1)


def cards_for_each(device: DeviceConfig, cluster: dict[str, float]) -> dict[str, float]:
    for kind, name in (("cuda", "GPU"), ("npu", "NPU")):
        if device.kind == kind or (
            device.kind == "auto" and not device.kernels and name in cluster
        ):
            return {name: 1.0}
    return {}


def disconnect() -> None:
    ray.shutdown()  # Actors and groups end with their job.


def connect() -> None:
    address = os.environ.get("RAY_ADDRESS") or "auto"
    if address.startswith("ray://"):
        raise UsageError(
            "RAY_ADDRESS is that of a Ray Client, and ranks must be reached directly.",
            "Run Stoker on a node of the cluster, with the head's host:port or auto.",
        )
    host, _, port = address.rpartition(":")
    try:
        if port.isdecimal():  # Ray would go on trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, OverflowError, ValueError, RuntimeError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise StokerError(f"No Ray cluster answers at {address}: {reason}.", _START_ONE) from None
