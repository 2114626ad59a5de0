"""Prefix-aware routing of requests to data-parallel replicas."""

import itertools
import zlib
from array import array
from collections.abc import Mapping

CHUNK_TOKENS = 64  # Prefixes are hashed in steps of this many tokens.
TOKENS_PER_REQUEST = 64  # A replica with one more request must save this many tokens to be chosen.

_REPLICA_BITS = 31


class ReplicaRouter:
    """Chooses a replica by its load, and by how much of the prompt it has been sent before.

    A stale or colliding table entry costs time, and never changes an answer.
    """

    def __init__(self, table: memoryview) -> None:
        """Each word of `table` holds a prefix's hash, above a bit for each replica that got it."""
        self._table = table
        self._round_robin = itertools.count()

    def choose(
        self,
        tokens: list[int],
        cache_salt: str | None,
        loads: Mapping[int, int],
        adapter_digest: bytes = b"",
    ) -> int:
        """Pick one of the replicas in `loads`, which has the number of requests at each."""
        table = self._table
        hashes = _hash_prefixes(tokens, cache_salt, adapter_digest)
        words = []  # For each prefix, its word in the table, or 0 if another prefix has that slot.
        for prefix_hash in hashes:
            word = table[prefix_hash % len(table)]
            words.append(word if word >> _REPLICA_BITS == prefix_hash else 0)

        def cost(replica: int) -> int:
            bit = _replica_bit(replica)
            num_chunks_seen = next((i for i, w in enumerate(words) if not w & bit), len(words))
            return TOKENS_PER_REQUEST * loads[replica] - CHUNK_TOKENS * num_chunks_seen

        replicas = sorted(loads)
        first = next(self._round_robin) % len(loads)  # Ties go to each replica in turn.
        chosen = min(replicas[first:] + replicas[:first], key=lambda r: (cost(r), loads[r]))
        chosen_bit = _replica_bit(chosen)
        for prefix_hash, word in zip(hashes, words, strict=True):
            table[prefix_hash % len(table)] = (prefix_hash << _REPLICA_BITS) | word | chosen_bit
        return chosen


def _replica_bit(replica: int) -> int:
    return 1 << (replica % _REPLICA_BITS)


def _hash_prefixes(tokens: list[int], cache_salt: str | None, adapter_digest: bytes) -> list[int]:
    """A hash of each prefix that is a whole number of chunks."""
    view = memoryview(array("q", tokens))
    hashes = []
    running = zlib.crc32(adapter_digest + (cache_salt or "").encode(errors="surrogatepass"))
    for stop in range(CHUNK_TOKENS, len(tokens) + 1, CHUNK_TOKENS):
        running = zlib.crc32(view[stop - CHUNK_TOKENS : stop], running)
        hashes.append(running)
    return hashes
