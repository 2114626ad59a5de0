import socket

import pytest

from stoker.config import DeviceConfig
from stoker.supervisor.cluster.actors import cards_for_each, cores_for_each
from stoker.supervisor.cluster.handshake import Door, dial


def test_only_a_caller_with_the_key_gets_through_even_behind_a_silent_one():
    door = Door("127.0.0.1", b"key")
    with socket.create_connection(door.address), dial(door.address, b"wrong", 1) as refused:
        assert refused.recv(1) == b""
        with dial(door.address, b"key", 2) as near, door.take(2) as far, door.take(1, 0) as none:
            near.sendall(b"x")
            assert (far.recv(1), none.recv(1)) == (b"x", b"")


def test_ranks_take_the_most_cores_with_which_all_fit():
    assert [cores_for_each(ranks, [16, 0, 8]) for ranks in (1, 2, 3, 4, 99)] == [16, 8, 8, 5, 1]


@pytest.mark.parametrize(
    ("device", "cluster", "each"),
    [
        ({}, {"CPU": 8}, {}),
        ({}, {"CPU": 8, "GPU": 4}, {"GPU": 1}),
        ({}, {"NPU": 8}, {"NPU": 1}),
        ({"kind": "cpu"}, {"GPU": 4}, {}),
        ({"kind": "cuda"}, {"CPU": 8}, {"GPU": 1}),  # An autoscaler may yet add one.
    ],
)
def test_a_rank_reserves_a_card_if_the_cluster_has_any(device, cluster, each):
    assert cards_for_each(DeviceConfig(**device), cluster) == each
