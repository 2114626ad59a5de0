"""The messages between a `MatcherPool`, its fork server and its helper processes."""

import errno

from msgspec import Struct

from stoker.ipc.engine_messages import StructuredOutputSpec

# Between a pool and a helper.


class MatcherInit(Struct, tag=True):
    """Creates a sequence's matcher. The response has the bitmask for the next token."""

    matcher_id: int  # Positive, and never reused within a pool.
    spec: StructuredOutputSpec
    # Applies to compiling and to each token separately, but to a trial as a whole.
    cpu_limit_seconds: float
    output_token_ids: list[int] = []  # The tokens generated so far, which are replayed.
    is_trial: bool = False  # Only test the grammar on a few tokens, and keep no matcher.


class AcceptTokens(Struct, tag=True, gc=False):
    """Advances a matcher by some tokens. The response has the bitmasks that follow them."""

    matcher_id: int
    tokens: list[int]
    draft_tokens: list[int] = []  # Matched on a copy, so they need no rollback.


class ValidateOutput(Struct, tag=True):
    """Validates a finished text against a JSON schema. The response has an error if it fails."""

    matcher_id: int
    schema: str
    text: str
    cpu_limit_seconds: float


class ReleaseMatcher(Struct, tag=True):
    """Frees a matcher and drops its queued requests. There is no response."""

    matcher_id: int


HelperRequest = MatcherInit | AcceptTokens | ValidateOutput | ReleaseMatcher


class HelperRequestBatch(Struct):
    """The requests that are sent to one helper in one write."""

    requests: list[HelperRequest]


class TokenBitmask(Struct, array_like=True, gc=False):
    """The tokens that are allowed at one position, and whether the output may end there."""

    bits: bytes  # Bit i % 8 of byte i // 8 allows token i. An empty bitmask allows every token.
    must_stop: bool = False  # Only EOS and stop tokens are allowed.
    # The grammar is not matched yet, so no stop token ends the output here.
    is_unfinished: bool = False


class HelperResponse(Struct, array_like=True, gc=False):
    """A helper's response to one request: bitmasks or an error."""

    matcher_id: int
    # One for the next token, then one after each draft token until one is rejected.
    masks: list[TokenBitmask] = []
    error_message: str | None = None  # Why the request failed. There are then no bitmasks.
    cpu_seconds: float = 0.0
    # The matcher held the GIL long enough to delay the others in its helper.
    is_blocking: bool = False
    # The next tokens, where the grammar leaves no choice. They serve as draft tokens.
    forced_tokens: list[int] = []


class GrammarError(Exception):
    """A grammar failed to compile or to advance, or an output failed validation.

    The message is part of a sentence. For a grammar, it follows "... is not usable:".
    """


# Between a pool and its fork server.


class ForkHelper(Struct, tag=True):
    """Asks the fork server for a new helper, whose socket is passed with this message."""

    helper_id: int


class KillHelper(Struct, tag=True):
    """Asks the fork server to kill a helper. It replies with a `HelperExit`."""

    helper_id: int


class Ping(Struct, tag=True):
    """A liveness check, which the fork server echoes."""


class HelperForked(Struct, tag=True):
    """Reports that a helper has started."""

    helper_id: int
    pid: int


class HelperExit(Struct, tag=True):
    """Reports that a helper has exited, or could not be started."""

    helper_id: int  # Zero means the fork server itself.
    cause: str
    # The ids of the matchers that may have caused the exit, with their CPU seconds.
    running: dict[int, float] = {}
    timed_out_id: int = 0  # The matcher that exceeded its CPU limit, or zero.
    has_crashed: bool = False  # It failed by itself, as in a stack overflow, and was not killed.


_SHORTAGES = {
    errno.EMFILE: "the process has run out of file descriptors (ulimit -n)",
    errno.ENFILE: "the system has run out of file descriptors (fs.file-max)",
    errno.ETOOMANYREFS: "the process has run out of file descriptors (ulimit -n)",
    errno.EAGAIN: "the system has run out of processes or threads (ulimit -u, pids.max)",
    errno.ENOMEM: "the system has run out of memory",
    errno.ENOBUFS: "the system has run out of memory",
}


def describe_shortage(error: BaseException | None) -> str | None:
    """Name the exhausted resource that caused this error or one in its context chain, if any."""
    while error:
        if isinstance(error, OSError) and error.errno in _SHORTAGES:
            return _SHORTAGES[error.errno]
        if isinstance(error, MemoryError):
            return _SHORTAGES[errno.ENOMEM]
        if isinstance(error, RuntimeError) and "start new thread" in str(error):
            return _SHORTAGES[errno.EAGAIN]
        error = error.__context__
    return None
