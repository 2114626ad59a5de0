"""From a block pool to events, over random histories, with no model."""

import hashlib
import random
import socket
from array import array

import msgspec
import pytest

from stoker.ipc.channel import Channel
from stoker.ipc.model_info import KVCacheGroupPlan, MemoryPlan
from stoker.kv_events.messages import CacheSnapshot, ToPublisher
from stoker.kv_events.mirror import CacheMirror
from stoker.kv_events.reporter import CacheReporter
from stoker.scheduler.block_pool import BlockContent, BlockPool
from tests.support.kv_events import CacheView
from tests.support.server import wait_until

NUM_BLOCKS = 30
PLAN = MemoryPlan(
    device="cpu",
    dtype="float32",
    quantization=None,
    cache_dtype="float32",
    num_parameters=0,
    memory_bytes=0,
    weight_bytes=0,
    activation_bytes=0,
    runtime_bytes=0,
    block_size=16,
    kv_cache_groups=[KVCacheGroupPlan(block_bytes=1, num_blocks=NUM_BLOCKS, blocks_per_request=1)],
    max_model_len=16,
    max_num_batched_tokens=16,
)


class Driver:
    """A block pool and its reporter, and the publisher's end of their connection."""

    def __init__(self, contents=(), max_queue_size=100_000):
        self.pool = BlockPool(NUM_BLOCKS)
        self.cache(contents)
        self.reporter = CacheReporter([self.pool], PLAN, max_queue_size)
        ours, theirs = socket.socketpair()
        self.reporter.connect(ours)
        self.channel = Channel(theirs, ToPublisher)

    def cache(self, contents):
        blocks = []
        for content in contents:
            if (block := self.pool.get_cached_block(content.block_hash)) is None:
                block = self.pool.allocate()
                self.pool.cache_block(block, content)
            else:
                self.pool.hold(block)
            blocks.append(block)
        self.pool.free_blocks(blocks)

    @property
    def expected(self):
        return {
            (0, each.block_hash): (each.parent_hash, tuple(array("i", each.token_ids)))
            for each in self.pool.cached_contents()
        }


def random_sequence(rng):
    parent_hash = None
    for _ in range(rng.randint(1, 8)):
        token_ids = array("i", [rng.randrange(3)] * 16).tobytes()
        block_hash = hashlib.sha256((parent_hash or b"") + token_ids).digest()
        yield BlockContent(block_hash, parent_hash, token_ids)
        parent_hash = block_hash


def publish(events, view):
    """Give the view a batch, in which no block may come before its parent."""
    order = [key for each in events for key in getattr(each, "block_hashes", ())]
    for each in events:
        if (parent := getattr(each, "parent_block_hash", None)) and (0, parent) not in view.blocks:
            assert parent not in order[order.index(each.block_hashes[0]) :]
    view.apply(view.last_number + 1, msgspec.msgpack.encode([0.0, events, 0]))


@pytest.mark.parametrize("seed", range(5))
def test_events_give_exactly_the_cached_blocks_across_new_workers(seed):
    rng = random.Random(seed)
    driver, mirror, view = Driver(), CacheMirror(use_int_block_hashes=False), CacheView()
    for _ in range(200):
        for _ in range(rng.randrange(4)):
            driver.cache(random_sequence(rng))
        if rng.random() < 0.1:  # It adopts some blocks, of which the last few were never reported.
            contents = driver.pool.cached_contents()
            driver = Driver(rng.sample(contents, rng.randint(0, len(contents))))
        driver.reporter.report()
        for report in driver.channel.receive_pending():
            publish(mirror.apply(report), view)
        assert view.blocks == driver.expected
        late = CacheView()
        publish(mirror.describe_all(), late)
        assert late.blocks == driver.expected


def test_a_stuck_publisher_blocks_nothing_and_then_gets_a_snapshot():
    rng = random.Random(0)
    driver, mirror, view = Driver(max_queue_size=50), CacheMirror(False), CacheView()
    for _ in range(5000):
        driver.cache(random_sequence(rng))
        driver.reporter.report()
    reports = []

    def has_caught_up():
        driver.reporter.report()
        reports.extend(driver.channel.receive_pending())
        return len(reports) > 1 and isinstance(reports[-1], CacheSnapshot)

    wait_until(has_caught_up)
    for report in reports:
        publish(mirror.apply(report), view)
    assert view.blocks == driver.expected
    assert len(reports) < 2500
