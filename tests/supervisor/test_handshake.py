import socket

from stoker.supervisor.cluster.actors import cores_for_each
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
