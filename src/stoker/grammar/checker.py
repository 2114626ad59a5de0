"""Trying a grammar out before its request is admitted."""

import hashlib
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from stoker.channel import Closed
from stoker.grammar.pool import Pool
from stoker.grammar.protocol import Opening, Refusal
from stoker.messages import Grammar, Guidance, Vocabulary

AT_ONCE = 4
REMEMBERED = 4096

_TOO_MUCH = "it takes too much time or memory, or is nested too deeply"


class Checker:
    def __init__(self) -> None:
        self._pool = Pool(kept=1)
        self._threads = ThreadPoolExecutor(AT_ONCE, "grammar")
        self._verdicts: OrderedDict[bytes, Future[str | None]] = OrderedDict()
        self._lock = threading.Lock()

    def fault(self, vocabulary: Vocabulary, grammar: Grammar) -> Future[str | None]:
        """Why the grammar is not usable, if it is not. Equal grammars share one trial."""
        key = hashlib.sha256(msgspec.msgpack.encode(grammar)).digest()
        with self._lock:
            verdict = self._verdicts.pop(key, None)
            # A matcher may also have been killed from outside, which says nothing of its grammar.
            if not verdict or (
                verdict.done() and (verdict.exception() or verdict.result() == _TOO_MUCH)
            ):
                verdict = self._threads.submit(self._rehearse, Guidance(vocabulary, grammar))
            self._verdicts[key] = verdict
            if len(self._verdicts) > REMEMBERED:
                self._verdicts.popitem(last=False)
        return verdict

    def _rehearse(self, guidance: Guidance) -> str | None:
        matcher = self._pool.begin(Opening(guidance, rehearse=True))
        try:
            reply = matcher.receive()
        except Closed:
            reply = Refusal(_TOO_MUCH)
        if isinstance(reply, Refusal):
            matcher.close()  # It may have grown large.
            return reply.reason
        self._pool.keep(matcher, guidance.grammar)
        return None
