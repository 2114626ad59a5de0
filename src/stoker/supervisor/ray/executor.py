"""The executor for `--distributed-executor-backend ray`."""

import itertools
import secrets
from collections.abc import Sequence

from stoker.config import Config
from stoker.ipc.control_messages import (
    AttachReplica,
    ForkWorker,
    PassFd,
    ProcessFailure,
    RankPlacement,
)
from stoker.supervisor.process import ProcessHandle
from stoker.supervisor.ray import handshake
from stoker.supervisor.ray.actors import RankActors
from stoker.supervisor.ray.messages import HOLDER_CONNECTION_ID, PassConnection
from stoker.supervisor.ray.remote_process import RemoteProcess


class RayExecutor:
    """Starts and connects ranks through the agent in each rank's Ray actor."""

    def __init__(self, config: Config) -> None:
        self._key = secrets.token_bytes(32)
        self._connection_ids = itertools.count(HOLDER_CONNECTION_ID + 1)
        self._actors = RankActors(config, self._key)

    def start_holder(self, rank: int) -> tuple[ProcessHandle, RankPlacement] | None:
        if placed := self._actors.place(rank):
            address, placement = placed
            connection = handshake.connect(address, self._key, HOLDER_CONNECTION_ID)
            return RemoteProcess("weight holder", rank, address, connection), placement
        return None

    def fork_worker(self, holder: ProcessHandle, message: ForkWorker) -> ProcessHandle:
        assert isinstance(holder, RemoteProcess)
        assert holder.rank is not None
        connection_id = next(self._connection_ids)
        connection = handshake.connect(holder.agent_address, self._key, connection_id)
        worker = RemoteProcess("worker", holder.rank, holder.agent_address, connection)
        holder.send_to_agent(PassConnection(message, connection_id))
        return worker

    def connect(
        self,
        worker: ProcessHandle,
        to_worker: PassFd,
        peer: ProcessHandle,
        to_peer: PassFd | AttachReplica,
    ) -> None:
        assert isinstance(worker, RemoteProcess)
        connection_id = next(self._connection_ids)
        if isinstance(peer, RemoteProcess) and isinstance(to_peer, PassFd):
            peer.send_to_agent(PassConnection(to_peer, connection_id, worker.agent_address))
        else:
            with handshake.connect(worker.agent_address, self._key, connection_id) as connection:
                peer.send(to_peer, [connection.fileno()])
        worker.send_to_agent(PassConnection(to_worker, connection_id))

    def share_memory(self, workers: Sequence[ProcessHandle], message: PassFd) -> None:
        """Do nothing: workers that get no shared memory use torch.distributed."""

    def inspect_failure(
        self, process: ProcessHandle, is_hung: bool, holder: ProcessHandle | None
    ) -> ProcessFailure:
        assert isinstance(process, RemoteProcess)
        return process.inspect_failure(is_hung)

    def close(self) -> None:
        self._actors.close()
