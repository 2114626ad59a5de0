"""Choosing a replica: by how much of the prompt it has seen, and by how much it has to do."""

import itertools
import zlib
from array import array
from collections.abc import Mapping

CHUNK_TOKENS = 64
LOAD_TOKENS = 64  # A replica with one request more must save this many tokens to be chosen.

_REPLICA_BITS = 31


class Router:
    """Remembers where prefixes were sent. A wrong guess costs time, and never changes an answer."""

    def __init__(self, table: memoryview) -> None:
        """Each word holds the hash of a prefix, and a bit for each replica that was sent it."""
        self._table = table
        self._turns = itertools.count()

    def choose(self, tokens: list[int], salt: str | None, loads: Mapping[int, int]) -> int:
        table, hashes = self._table, _hashes(tokens, salt)
        words = [table[each % len(table)] for each in hashes]
        holders = [w * (w >> _REPLICA_BITS == each) for each, w in zip(hashes, words, strict=True)]

        def cost(replica: int) -> int:
            seen = sum(1 for _ in itertools.takewhile(_bit(replica).__and__, holders))
            return LOAD_TOKENS * loads[replica] - CHUNK_TOKENS * seen

        order, turn = sorted(loads), next(self._turns) % len(loads)
        chosen = min(order[turn:] + order[:turn], key=lambda each: (cost(each), loads[each]))
        for each, word in zip(hashes, holders, strict=True):
            table[each % len(table)] = each << _REPLICA_BITS | word | _bit(chosen)
        return chosen


def _bit(replica: int) -> int:
    return 1 << replica % _REPLICA_BITS


def _hashes(tokens: list[int], salt: str | None) -> list[int]:
    view, hashes = memoryview(array("q", tokens)), []
    running = zlib.crc32((salt or "").encode(errors="surrogatepass"))
    for stop in range(CHUNK_TOKENS, len(tokens) + 1, CHUNK_TOKENS):
        running = zlib.crc32(view[stop - CHUNK_TOKENS : stop], running)
        hashes.append(running)
    return hashes
