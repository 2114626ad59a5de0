"""The memory that API servers share: ring buffers, poison rejections and the router's table."""

import os
import random
from collections import Counter

from stoker import system
from stoker.engine.poison import PoisonDetector, SequenceKey
from stoker.engine.router import ReplicaRouter
from stoker.engine.shared_state import QueueSize, RingBuffer, SharedState


def two_api_servers() -> list[SharedState]:
    fd = system.create_anonymous_file("test")
    return [SharedState(each, index, 2) for index, each in enumerate((fd, os.dup(fd)))]


def test_a_ring_buffer_keeps_the_newest_records_whole_however_often_it_wraps(request):
    file = os.fdopen(system.create_anonymous_file("test"), "r+b")
    request.addfinalizer(file.close)
    file.truncate(1000)
    cursors = memoryview(bytearray(24)).cast("q")
    writer = RingBuffer(file, 0, 1000, cursors)
    reader = RingBuffer(file, 0, 1000, cursors)
    rng = random.Random(0)
    written = []
    for _ in range(300):
        written.append(rng.randbytes(rng.randrange(300)))
        writer.append(written[-1])
        kept = [reader.read(position) for position, _ in reader.records_since(0)]
        assert kept == written[-len(kept) :]
        assert reader.newest == written[-1]
        assert kept == written or sum(len(r) + 8 for r in written[-len(kept) - 1 :]) > 1000
    assert reader.read(0) is None


def test_queue_sizes_add_up_over_the_api_servers():
    here, there = two_api_servers()
    here.publish_queue_size(QueueSize(1, 2, 3, 4))
    there.publish_queue_size(QueueSize(10, 20, 30, 40))
    assert here.total_queue_size == there.total_queue_size == QueueSize(11, 22, 33, 44)


def test_a_poison_request_is_rejected_at_every_api_server():
    here, there = map(PoisonDetector, two_api_servers())
    for _ in range(2):
        assert not there.is_rejected(b"bad")
        here.diagnose([(SequenceKey(b"bad", None), 0, 1)], was_isolated=True, is_external=False)
    assert there.is_rejected(b"bad")


def test_api_servers_route_a_conversation_alike_until_its_replica_is_far_busier():
    here, there = (ReplicaRouter(state.prefix_table) for state in two_api_servers())
    prompt = list(range(640))
    assert here.choose(prompt, None, {0: 1, 1: 0}) == 1
    assert there.choose(prompt, "salted", {0: 0, 1: 1}) == 0
    assert there.choose([*prompt, 1], None, {0: 0, 1: 9}) == 1
    assert there.choose([*prompt, 1], None, {0: 0, 1: 11}) == 0


def test_a_common_system_prompt_does_not_send_every_request_to_one_replica():
    router = ReplicaRouter(SharedState().prefix_table)
    loads = Counter(dict.fromkeys(range(4), 0))
    for user in range(40):
        loads[router.choose([*range(200), *[user] * 100], None, loads)] += 1
    assert set(loads.values()) == {10}
