"""The parts of the Ray executor that need no cluster: the handshake and resource requests."""

import socket

import pytest

from stoker.config import DeviceConfig
from stoker.supervisor.ray.actors import accelerators_per_rank, cpus_per_rank
from stoker.supervisor.ray.handshake import AuthListener, connect


def test_only_a_peer_with_the_key_connects_and_a_silent_peer_blocks_no_other():
    listener = AuthListener("127.0.0.1", b"key")
    with (
        socket.create_connection(listener.address),
        connect(listener.address, b"wrong", 1) as refused,
    ):
        assert refused.recv(1) == b""
        with (
            connect(listener.address, b"key", 2) as client,
            listener.take(2) as server,
            listener.take(1, 0) as missing,
        ):
            client.sendall(b"x")
            assert (server.recv(1), missing.recv(1)) == (b"x", b"")


def test_ranks_take_the_most_cpus_with_which_all_fit():
    assert [cpus_per_rank(ranks, [16, 0, 8]) for ranks in (1, 2, 3, 4, 99)] == [16, 8, 8, 5, 1]


@pytest.mark.parametrize(
    ("device", "cluster", "expected"),
    [
        (DeviceConfig(), {"CPU": 8}, {}),
        (DeviceConfig(), {"CPU": 8, "GPU": 4}, {"GPU": 1}),
        (DeviceConfig(), {"NPU": 8}, {"NPU": 1}),
        (DeviceConfig(device_type="cpu"), {"GPU": 4}, {}),
        (
            DeviceConfig(device_type="cuda"),
            {"CPU": 8},
            {"GPU": 1},
        ),  # An autoscaler may yet add one.
    ],
)
def test_a_rank_reserves_an_accelerator_if_the_cluster_has_any(device, cluster, expected):
    assert accelerators_per_rank(device, cluster) == expected
