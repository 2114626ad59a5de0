"""The encoder cache frees an image's embeddings only when nothing can need them."""

from stoker.ipc.engine_messages import MultiModalItem
from stoker.scheduler.encoder_cache import ENCODER_CACHE_TOKENS, EncoderCacheManager
from tests.scheduler.helpers import add_request, make_scheduler, step


def test_evicted_embeddings_stay_until_their_sequence_has_computed_them():
    tokens = ENCODER_CACHE_TOKENS  # So that the cache holds one image.
    scheduler = make_scheduler(num_blocks=tokens, token_budget=3 * tokens)
    cache = EncoderCacheManager(tokens)
    for request_id, digest in enumerate([b"first", b"second"]):
        add_request(
            scheduler,
            request_id,
            [0] * (tokens + 1),
            images=[MultiModalItem(0, tokens, digest, b"")],
        )
    assert step(scheduler) == []

    first = cache.next_task(scheduler.running, in_progress=None)
    cache.add(first)
    second = cache.next_task(scheduler.running, in_progress=None)
    cache.add(second)
    assert cache.take_freed() == set()

    assert step(scheduler) == [(0, 0, tokens + 1), (1, 0, tokens + 1)]
    assert cache.next_task(scheduler.running, in_progress=None) is None
    assert cache.take_freed() == {first.key}
