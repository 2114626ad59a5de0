"""What a helper computes: a sequence's first mask, its next ones, or a trial of its grammar."""

from collections.abc import Callable
from contextlib import suppress

from stoker.structured_output.compiler import Compiler
from stoker.structured_output.cursor import Cursor
from stoker.structured_output.protocol import Advance, Mask, Open, Unusable

TRIAL_TOKENS = 16


def open_cursor(compiler: Compiler, question: Open, restart_timer: Callable[[], None]) -> Cursor:
    """The limit is for each token, so that a long output can always be replayed."""
    cursor = Cursor(compiler, question.guidance)
    for token in question.output:
        restart_timer()
        cursor.push(token)
    restart_timer()
    return cursor


def try_out(compiler: Compiler, question: Open) -> None:
    """Automata are built as they are walked, so most explosions come after the first token."""
    cursor, ends = Cursor(compiler, question.guidance), int.from_bytes(compiler.ends, "little")
    compiler.clear_cache()  # Its verdict is kept, so it is not tried again.
    for _ in range(TRIAL_TOKENS):
        onward = int.from_bytes(cursor.mask().bits, "little") & ~ends
        if not onward:
            return
        cursor.push(onward.bit_length() - 1)
    cursor.mask()


def advance(cursor: Cursor, question: Advance) -> list[Mask]:
    for token in question.tokens:
        cursor.push(token)
    masks = [cursor.mask()]
    ahead = cursor.fork() if question.guesses else cursor
    with suppress(Unusable):  # The sequence may never go that way.
        for guess in question.guesses:
            if not _continues(masks[-1], guess):
                break
            ahead.push(guess)
            masks.append(ahead.mask())
    return masks


def _continues(mask: Mask, token: int) -> bool:
    allowed = not mask.bits or int.from_bytes(mask.bits[token // 8 :][:1]) >> token % 8 & 1
    return bool(allowed) and not mask.complete
