"""The server's end of a trainer's weight stream."""

import asyncio
from collections import deque
from typing import IO, Self

import msgspec

from stoker.checks import short_repr
from stoker.engine.training.part_writer import PartWriter
from stoker.errors import RequestError
from stoker.ipc.weight_stream import GREETING, LENGTH, TensorHeader

CONNECT_SECONDS = 60  # A trainer may start to listen only after it has asked the server to connect.
GREETING_SECONDS = 10
SILENCE_SECONDS = 600  # A trainer may gather each tensor from other machines before it sends it.
_CHUNK_BYTES = 1 << 20


class WeightReceiver:
    """A connection to a trainer, from which tensors are read into the parts of an update."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def connect(cls, host: str, port: int) -> Self:
        """Connect to a trainer, and check that it speaks this stream and not NCCL's rendezvous."""
        address = f"{short_repr(host)} port {port}"
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                receiver = cls(*await _connect_when_listening(host, port))
        except (OSError, ValueError) as error:
            reason = str(error) or f"nothing listened there within {CONNECT_SECONDS} s"
            raise RequestError(f"Cannot reach the trainer at {address}: {reason}.") from None
        greeting = b""
        try:
            async with asyncio.timeout(GREETING_SECONDS):
                greeting = await receiver._reader.readexactly(len(GREETING))
        except (OSError, EOFError):
            pass
        finally:
            if greeting != GREETING:
                receiver.close()
        if greeting != GREETING:
            raise RequestError(
                f"The trainer at {address} does not send Stoker's weight stream, and NCCL is not "
                "supported.",
                "Run the trainer with `stoker as-vllm`, of the same release as the server.",
            )
        return receiver

    async def read_part(self, file: IO[bytes], expected: deque[TensorHeader]) -> None:
        """Read tensors into `file` until it is full, taking each from the front of `expected`."""
        part = PartWriter(file)
        while expected and not part.is_full:
            header = expected.popleft()
            await self._expect(header)
            num_bytes = part.add_tensor(header)
            for start in range(0, num_bytes, _CHUNK_BYTES):
                file.write(await self._read(min(_CHUNK_BYTES, num_bytes - start)))
        if not expected:
            await self._expect(None)
        part.write_header()

    def close(self) -> None:
        self._writer.transport.abort()

    async def _expect(self, expected: TensorHeader | None) -> None:
        """Read a header, or for None the end of the tensors, and raise if it is another."""
        (length,) = LENGTH.unpack(await self._read(LENGTH.size))
        encoded = await self._read(length)
        try:
            header = msgspec.json.decode(encoded, type=TensorHeader) if length else None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise RequestError(f"The trainer sent a damaged header: {error}.") from None
        if header != expected:
            raise RequestError(
                f"The trainer sent {_describe(header)} where update_info has {_describe(expected)}."
            )

    async def _read(self, num_bytes: int) -> bytes:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                return await self._reader.readexactly(num_bytes)
        except (OSError, EOFError):
            raise RequestError(
                f"The trainer closed its connection, or sent nothing for {SILENCE_SECONDS} s."
            ) from None


async def _connect_when_listening(
    host: str, port: int
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    while True:
        try:
            return await asyncio.open_connection(host, port, limit=_CHUNK_BYTES)
        except ConnectionRefusedError:
            await asyncio.sleep(0.1)


def _describe(header: TensorHeader | None) -> str:
    if header is None:
        return "no more tensors"
    return f"{header.name[:200]} ({header.dtype[:20]} {short_repr(list(header.shape))})"
