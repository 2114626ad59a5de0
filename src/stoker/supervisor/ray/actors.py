"""Every call to Ray: an actor for each rank, in a placement group for each replica."""

import logging
import os
import socket
import threading
import time
from concurrent.futures import Future
from typing import Any

from stoker import __version__
from stoker.config import Config, DeviceConfig
from stoker.errors import StokerError, UsageError
from stoker.ipc.control_messages import RankPlacement
from stoker.supervisor.ray.agent import Agent
from stoker.supervisor.ray.handshake import CONNECT_SECONDS, Address

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError:
    raise UsageError("Ray is not installed.", "Run: pip install 'stoker[ray]'") from None

log = logging.getLogger(__name__)

PLACEMENT_WARNING_SECONDS = 10  # After this long, a log line says what a rank is waiting for.
RETRY_SECONDS = 3
_START_CLUSTER = "Start one with `ray start --head`, and give its address in RAY_ADDRESS."


class StokerRank:
    """The Ray actor of one rank. Ray's dashboard shows this name."""

    def start(self, key: bytes, rank: int) -> tuple[str, Address, float]:
        """Start the agent. Returns Stoker's version, the agent's address and the node's CPUs."""
        self._agent = Agent(ray.util.get_node_ip_address(), key, rank)
        node = ray.get_runtime_context().get_node_id()
        cores = next(each["Resources"]["CPU"] for each in ray.nodes() if each["NodeID"] == node)
        return __version__, self._agent.address, cores


class RankActors:
    """Reserves resources for all ranks, and starts or replaces each rank's actor."""

    def __init__(self, config: Config, key: bytes) -> None:
        connect_to_cluster()
        self._key = key
        self._parallel_config = config.parallel
        live_nodes = [node for node in ray.nodes() if node["Alive"]]
        node_cpus = [int(node["Resources"].get("CPU", 0)) for node in live_nodes]
        self._num_cpus = config.device.num_threads or cpus_per_rank(
            self._parallel_config.world_size_across_dp, node_cpus
        )
        # Ray makes only the reserved device visible to each actor.
        self._accelerators = accelerators_per_rank(config.device, ray.cluster_resources())
        bundles = [
            {"CPU": float(self._num_cpus)} | self._accelerators
        ] * self._parallel_config.world_size
        self._placement_groups = [
            ray.util.placement_group(bundles, "PACK")
            for _ in range(self._parallel_config.data_parallel_size)
        ]
        self._actors: dict[int, Any] = {}
        self._placing: dict[int, Future[tuple[Address, RankPlacement]]] = {}

    def place(self, rank: int) -> tuple[Address, RankPlacement] | None:
        """Start a new actor in the background. Returns None until its agent is running."""
        if rank not in self._placing:
            # Any call to Ray may block on its head node, and the other ranks must stay supervised.
            future = Future[tuple[Address, RankPlacement]]()
            self._placing[rank] = future
            threading.Thread(
                target=self._place_with_retries, args=[rank, future], daemon=True
            ).start()
        return self._placing.pop(rank).result() if self._placing[rank].done() else None

    def close(self) -> None:
        disconnect_from_cluster()

    def _place_with_retries(self, rank: int, future: Future[tuple[Address, RankPlacement]]) -> None:
        """Start the actor. A failure at start-up is fatal, while a restart keeps trying."""
        is_restart = rank in self._actors
        while not future.done():
            try:
                future.set_result(self._start_actor(rank))
            except Exception as error:
                if not is_restart:
                    future.set_exception(error)
                    return
                # Ray may try a node that it does not yet know to be dead.
                log.warning("%s Trying again in %d s.", str(error).splitlines()[0], RETRY_SECONDS)
                time.sleep(RETRY_SECONDS)

    def _start_actor(self, rank: int) -> tuple[Address, RankPlacement]:
        if old := self._actors.get(rank):
            ray.kill(old)
        replica, index = divmod(rank, self._parallel_config.world_size)
        strategy = PlacementGroupSchedulingStrategy(self._placement_groups[replica], index)
        actor_class = ray.remote(StokerRank).options(
            num_cpus=self._num_cpus,
            num_gpus=self._accelerators.get("GPU", 0),
            resources={name: count for name, count in self._accelerators.items() if name != "GPU"},
            scheduling_strategy=strategy,
        )
        actor: Any = actor_class.remote()
        self._actors[rank] = actor
        started = actor.start.remote(self._key, rank)
        if not ray.wait([started], timeout=PLACEMENT_WARNING_SECONDS)[0]:
            wanted = f"{self._num_cpus} free CPUs" + "".join(
                f" and one {n}" for n in self._accelerators
            )
            log.warning("Rank %d waits for a Ray node with %s", rank, wanted)
        try:
            version, address, node_cpus = ray.get(started)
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
        local_world_size = max(1, int(node_cpus) // self._num_cpus)
        return address, RankPlacement(
            rank, local_world_size, address=address[0], num_threads=self._num_cpus
        )


def cpus_per_rank(num_ranks: int, node_cpus: list[int]) -> int:
    """The most CPUs for each rank with which all ranks fit on these nodes.

    If they do not fit at all it is 1, since an autoscaler may yet add nodes.
    """
    for count in range(max(node_cpus, default=0), 1, -1):
        if sum(cpus // count for cpus in node_cpus) >= num_ranks:
            return count
    return 1


def accelerators_per_rank(device: DeviceConfig, cluster: dict[str, float]) -> dict[str, float]:
    """The accelerator that each rank reserves, as Ray resources, given those of the `cluster`."""
    is_auto = device.device_type == "auto" and not device.kernels
    for kind, name in (("cuda", "GPU"), ("npu", "NPU")):
        if device.device_type == kind or (is_auto and name in cluster):
            return {name: 1.0}
    return {}


def disconnect_from_cluster() -> None:
    ray.shutdown()  # RankActors and placement groups end with their job.


def connect_to_cluster() -> None:
    """Join the running cluster that RAY_ADDRESS names, or the one on this machine."""
    address = os.environ.get("RAY_ADDRESS") or "auto"
    if address.startswith("ray://"):
        raise UsageError(
            "RAY_ADDRESS is that of a Ray Client, and ranks must be reached directly.",
            "Run Stoker on a node of the cluster, with the head's host:port or auto.",
        )
    host, _, port = address.rpartition(":")
    try:
        if port.isdecimal():  # Fail fast, where Ray would go on trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, OverflowError, ValueError, RuntimeError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise StokerError(
            f"No Ray cluster answers at {address}: {reason}.", _START_CLUSTER
        ) from None
