"""The decode server's end of a transfer. It checks all that arrives before a worker sees it."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator

import msgspec

from stoker.ipc.engine_messages import TransferSource
from stoker.ipc.store_messages import TransferOutcome, TransferReport
from stoker.kv_store.bulk_channel import Bytes, read_exactly
from stoker.kv_store.protocol import Blocks, Fetch, Found
from stoker.kv_store.transfer import wire
from stoker.kv_store.transfer.wire import BadData, FrameStream, Handshake
from stoker.logs import ThrottledLog

_log = ThrottledLog(logging.getLogger(__name__))

_EXPLANATIONS: dict[TransferOutcome, str] = {
    "incomplete": "lacked some blocks. If this repeats, raise its --kv-offloading-size",
    "late": "had not sent its blocks when the request stopped waiting",
    "unreachable": "could not be reached, or hung up. If it is running, its "
    "VLLM_NIXL_SIDE_CHANNEL_HOST and _PORT must be an address that this machine can reach",
    "refused": "refused the ticket. Either it has restarted, or another server has that address",
    "corrupt": "sent data that failed its checks",
}


class _Refused(Exception):
    """The other end has closed the connection in answer to the grant."""


def pull_blocks(
    fetch: Fetch,
    source: TransferSource,
    deliver: Callable[[Found | Blocks, list[Bytes]], None],
    is_active: Callable[[], bool],
    report: TransferReport,
) -> None:
    """Answer a Fetch from a prefill server, and count the outcome. A failure only ends it early."""
    started_at = time.monotonic()
    outcome: TransferOutcome = "incomplete"
    try:
        with socket.create_connection((source.host, source.port), wire.IO_SECONDS) as connection:
            stream = _authenticate(connection, source)
            found = _request_hit(stream, fetch)
            deliver(found, [])
            num_missing = found.num_blocks
            for message, payload in _receive_blocks(stream, fetch, found.hit_end):
                if not is_active():
                    break
                deliver(message, [payload])
                report.received_bytes += len(payload)
                num_missing -= len(message.block_hashes)
            if not num_missing:
                outcome = "complete"
    except (OSError, EOFError):
        outcome = "unreachable"
    except _Refused:
        outcome = "refused"
    except BadData:
        outcome = "corrupt"
    if outcome != "complete" and not is_active():
        outcome = "late"
    report.outcomes[outcome] += 1
    if outcome == "complete":
        report.durations.observe(time.monotonic() - started_at)
    else:
        _log.warning(
            outcome,
            f"A prompt is computed again: the prefill server at {source.host}, port {source.port}, "
            f"{_EXPLANATIONS[outcome]}.",
        )


def _authenticate(connection: socket.socket, source: TransferSource) -> FrameStream:
    """Prove that we hold the grant's key, and have the other end prove the same."""
    magic, their_nonce = wire.CHALLENGE.unpack(read_exactly(connection, wire.CHALLENGE.size))
    if magic != wire.MAGIC:
        raise BadData("it is not a transfer port")
    nonce = os.urandom(wire.NONCE_BYTES)
    handshake = Handshake(bytes.fromhex(source.key.value), their_nonce + nonce)
    connection.sendall(wire.ANSWER.pack(wire.MAGIC, source.grant, nonce, handshake.proof))
    stream = FrameStream(connection, handshake, b"decode")
    try:
        stream.receive(max_bytes=0)
    except EOFError:
        raise _Refused from None
    return stream


def _request_hit(stream: FrameStream, fetch: Fetch) -> Found:
    stream.send(msgspec.msgpack.encode(msgspec.structs.replace(fetch, source=None)))
    answer = stream.receive(wire.HIT_END.size)
    if len(answer) < wire.HIT_END.size:
        raise BadData("the answer is too short")
    (hit_end,) = wire.HIT_END.unpack(answer)
    if hit_end not in fetch.candidate_ends:
        raise BadData("the hit was not asked for")
    return Found(fetch.fetch_id, hit_end, hit_end, fetch.count_blocks(hit_end))


def _receive_blocks(
    stream: FrameStream, fetch: Fetch, hit_end: int
) -> Iterator[tuple[Blocks, memoryview]]:
    """Yield the batches of a hit. The order is agreed, and a batch that is short is the last."""
    for message in fetch.split_into_batches(hit_end):
        block_bytes = fetch.groups[message.group_index].block_bytes
        num_expected = len(message.block_hashes)
        payload = stream.receive(num_expected * block_bytes)
        num_blocks, remainder = divmod(len(payload), block_bytes)
        if remainder:
            raise BadData("a block is cut short")
        if num_blocks:
            del message.block_hashes[num_blocks:]
            yield message, payload
        if num_blocks < num_expected:
            return
