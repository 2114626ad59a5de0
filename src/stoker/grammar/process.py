"""The process that holds the tokenizer's trie, and forks a matcher for each socket it is sent.

llguidance overflows its stack on a long chain of references, and its own limits do not bound the
time of a mask. So each sequence has a process to itself, which the kernel ends at a limit.
"""

import gc
import os
import resource
import signal
import socket
import sys
from contextlib import suppress

import msgspec

from stoker import system
from stoker.channel import Channel, Closed
from stoker.grammar.compiler import Compiler
from stoker.grammar.cursor import Cursor
from stoker.grammar.protocol import Advance, Mask, Masks, Opening, Question, Refusal, Unusable
from stoker.messages import Vocabulary

# Seconds of processor time, so that a busy machine refuses nothing that an idle one serves.
STEP_SECONDS = 2.0
REPLAY_SECONDS = 20.0  # To begin what has passed a rehearsal, and catch up with its output.
MEMORY_BYTES = 2 << 30
IDLE_SECONDS = 300
REHEARSED_TOKENS = 16


def main(control: socket.socket, vocabulary: Vocabulary) -> None:
    system.name_process("stoker-grammar")
    compiler: Compiler | Refusal
    try:
        compiler = Compiler(vocabulary)
    except Exception as error:  # Whatever it is, each request should be told.
        compiler = Refusal(f"this model's tokenizer cannot be used with a grammar: {error}")
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps them.
    parent = os.getpid()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection, suppress(OSError):
            if os.fork() == 0:
                try:
                    control.close()
                    system.die_with_parent(parent)
                    _limit()
                    _serve(connection, compiler)
                finally:
                    os._exit(0)


def _limit() -> None:
    system.volunteer_for_oom_kill()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A panic would print the client's text.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # It is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))


def _serve(connection: socket.socket, compiler: Compiler | Refusal) -> None:
    channel = Channel[Question](connection, Question)
    cursor = None
    with suppress(Closed):
        while True:
            signal.alarm(IDLE_SECONDS)  # Whoever still needs this matcher will begin another.
            question = channel.receive()
            signal.setitimer(signal.ITIMER_PROF, STEP_SECONDS)
            try:
                if isinstance(compiler, Refusal):
                    raise Unusable(compiler.reason)
                if isinstance(question, Advance):
                    assert cursor is not None
                    channel.send(_advance(cursor, question))
                else:
                    cursor = _begin(compiler, channel.descriptor())
                    channel.send(Masks([cursor.mask()]))
            except Unusable as error:
                channel.send(Refusal(str(error)))


def _begin(compiler: Compiler, descriptor: int) -> Cursor:
    with open(descriptor, "rb") as file:
        opening = msgspec.msgpack.decode(file.read(), type=Opening)
    if not opening.rehearse:
        signal.setitimer(signal.ITIMER_PROF, REPLAY_SECONDS)
    cursor = Cursor(compiler, opening.guidance)
    for token in opening.output:
        cursor.push(token)
    if opening.rehearse:
        _rehearse(cursor, compiler.ends)
    return cursor


def _rehearse(cursor: Cursor, ends: bytes) -> None:
    """Automata are built as they are walked, so most explosions come after the first token."""
    for _ in range(REHEARSED_TOKENS):
        onward = int.from_bytes(cursor.mask().bits, "little") & ~int.from_bytes(ends, "little")
        if not onward:
            return
        cursor.push(onward.bit_length() - 1)


def _advance(cursor: Cursor, question: Advance) -> Masks:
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
    return Masks(masks)


def _continues(mask: Mask, token: int) -> bool:
    allowed = not mask.bits or int.from_bytes(mask.bits[token // 8 :][:1]) >> token % 8 & 1
    return bool(allowed) and not mask.complete


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), msgspec.json.decode(sys.argv[2], type=Vocabulary))
    os._exit(0)
