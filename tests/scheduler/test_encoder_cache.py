"""The encoder cache frees an image's embeddings only when nothing can need them."""

from stoker.ipc.engine_messages import MultiModalItem
from stoker.scheduler.encoder_cache import ENCODER_CACHE_TOKENS, EncoderCacheManager
from tests.scheduler.helpers import add_request, make_scheduler, run_batch, step


def test_evicted_embeddings_stay_until_their_sequence_has_computed_them():
    tokens = ENCODER_CACHE_TOKENS  # So that the cache holds one image.
    scheduler = make_scheduler(num_blocks=tokens, token_budget=3 * tokens)
    cache = EncoderCacheManager()
    for request_id, digest in enumerate([b"first", b"second"]):
        add_request(
            scheduler,
            request_id,
            [0] * (tokens + 1),
            images=[MultiModalItem(0, tokens, digest, {})],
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


def test_the_cache_is_limited_by_tokens_and_not_by_items():
    sizes = [ENCODER_CACHE_TOKENS // 4] * 3 + [ENCODER_CACHE_TOKENS // 2 + 1]
    scheduler = make_scheduler(num_blocks=ENCODER_CACHE_TOKENS, token_budget=ENCODER_CACHE_TOKENS)
    cache = EncoderCacheManager()
    keys, freed = [], set()
    for index, size in enumerate(sizes):
        image = MultiModalItem(0, size, bytes([index]), {})
        add_request(scheduler, index, [0] * (size + 1), images=[image])
        step(scheduler)
        task = cache.next_task(scheduler.running, in_progress=None)
        cache.add(task)
        keys.append(task.key)
        step(scheduler)
        assert cache.next_task(scheduler.running, in_progress=None) is None
        freed |= cache.take_freed()
    assert freed == set(keys[:2])


def test_the_encoder_does_not_run_far_ahead_of_prefill():
    size, num_requests = ENCODER_CACHE_TOKENS, 12
    scheduler = make_scheduler(
        num_blocks=num_requests * size, token_budget=size // 4, max_num_seqs=num_requests
    )
    cache = EncoderCacheManager()
    for index in range(num_requests):
        image = MultiModalItem(0, size, bytes([index]), {})
        add_request(scheduler, index, [0] * (size + 1), images=[image], max_tokens=1)
    held, most_held = set(), 0
    for _ in range(6 * num_requests):
        if task := cache.next_task(scheduler.running, in_progress=None):
            cache.add(task)
            held.add(task.key)
        held -= cache.take_freed()
        most_held = max(most_held, len(held))
        step(scheduler)
    assert not scheduler.sequences
    assert most_held == 2


def test_each_chunk_gets_the_embeddings_of_its_own_placeholders():
    image = MultiModalItem.from_runs([range(1, 4), range(5, 6), range(8, 12)], b"", {})
    for token_budget in range(1, 13):
        scheduler = make_scheduler(token_budget=token_budget)
        add_request(scheduler, 0, [0] * 12, images=[image])
        scheduler.sequences[0].encoded_items.add(image.start)
        embedding_at = {}
        for start in range(0, 12, token_budget):
            batch = scheduler.schedule()
            for each in batch.encoder_inputs:
                rows = range(image.num_embeds)[each.embeddings]
                embedding_at |= dict(enumerate(rows, start + each.token_index))
            run_batch(scheduler, batch)
        assert embedding_at == {1: 0, 2: 1, 3: 2, 5: 3, 8: 4, 9: 5, 10: 6, 11: 7}


def test_the_last_token_of_a_prompt_waits_for_its_image():
    scheduler = make_scheduler()
    add_request(scheduler, 0, [0] * 5, images=[MultiModalItem(4, 5, b"", {})])
    assert step(scheduler) == [(0, 0, 4)]
    assert step(scheduler) == []
