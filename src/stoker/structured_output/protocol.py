"""The messages between a pool, its fork server and its helper processes."""

import errno

from msgspec import Struct

from stoker.ipc.engine_messages import StructuredOutputSpec

# To a helper, and back.


class Open(Struct, tag=True):
    """Start a sequence's matcher. It is answered with the mask for the next token."""

    sequence: int  # Above zero, and never used twice in a pool.
    guidance: StructuredOutputSpec
    limit: float  # CPU seconds for compiling, and for each token. For all of a trial.
    output: list[int] = []  # So far.
    trial: bool = False  # Only try the grammar out, and keep no matcher.


class Advance(Struct, tag=True, gc=False):
    sequence: int
    tokens: list[int]
    guesses: list[int] = []  # Tokens that may follow. The matcher does not keep them.


class Validate(Struct, tag=True):
    """Check a finished text against a schema. If it is not valid, the answer is a refusal."""

    sequence: int
    schema: str
    text: str
    limit: float  # CPU seconds.


class Release(Struct, tag=True):
    sequence: int


Question = Open | Advance | Validate | Release


class Questions(Struct):
    questions: list[Question]


class Mask(Struct, array_like=True, gc=False):
    bits: bytes  # Bit i % 8 of byte i // 8 allows token i. Empty: all.
    complete: bool = False  # Nothing but an end is left.
    unfinished: bool = False  # The grammar is not met yet, so no stop id ends the reply here.


class Answer(Struct, array_like=True, gc=False):
    sequence: int
    masks: list[Mask] = []  # For the next token, then after each guess until one is not allowed.
    refusal: str | None = None  # In their place, why the grammar is not usable.
    seconds: float = 0.0  # Of CPU time.
    blocking: bool = False  # The matcher kept the GIL for long, and so held up its neighbours.


class Unusable(Exception):
    """A grammar cannot be compiled, or cannot go on. The message completes "It is not usable:"."""


# To the fork server, and back.


class Fork(Struct, tag=True):
    """The new helper's socket travels with this message."""

    helper: int


class Kill(Struct, tag=True):
    helper: int


class Ping(Struct, tag=True):
    """It is sent back."""


class Forked(Struct, tag=True):
    helper: int
    pid: int


class Exit(Struct, tag=True):
    """A helper has ended, or could not be started."""

    helper: int  # Zero: the fork server itself.
    cause: str
    running: dict[int, float] = {}  # The sequences that may be the cause, with their CPU seconds.
    overran: int = 0  # The sequence that passed its limit, if one did.
    crashed: bool = False  # By its own doing, such as a stack overflow, and not from outside.


_SHORTAGES = {
    errno.EMFILE: "the process has run out of file descriptors (ulimit -n)",
    errno.ENFILE: "the system has run out of file descriptors (fs.file-max)",
    errno.ETOOMANYREFS: "the process has run out of file descriptors (ulimit -n)",
    errno.EAGAIN: "the system has run out of processes or threads (ulimit -u, pids.max)",
    errno.ENOMEM: "the system has run out of memory",
    errno.ENOBUFS: "the system has run out of memory",
}


def shortage(error: BaseException | None) -> str | None:
    """What ran out, if that is behind this error or one that led to it."""
    while error:
        if isinstance(error, OSError) and error.errno in _SHORTAGES:
            return _SHORTAGES[error.errno]
        if isinstance(error, MemoryError):
            return _SHORTAGES[errno.ENOMEM]
        if isinstance(error, RuntimeError) and "start new thread" in str(error):
            return _SHORTAGES[errno.EAGAIN]
        error = error.__context__
    return None
