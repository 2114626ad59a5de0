"""Runs `stoker chat` and `stoker complete`: reads each turn, and prints the streamed reply.

In a pipe, standard output holds the replies and nothing else.
"""

import asyncio
import io
import json
import math
import re
import sys
import time
from argparse import Namespace
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from typing import Any, TextIO
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from rich.console import Console

from stoker.bench.client import ApiClient, ApiError, Chunk, Unreachable
from stoker.bench.config import Endpoint
from stoker.cli.command_parser import read_api_key
from stoker.config import Secret
from stoker.errors import StokerError
from stoker.logs import escape_control_chars

LIST_TIMEOUT_SECONDS = 60  # A server that is still loading holds the request for a while.


def run(command: str, args: Namespace) -> int:
    """Answer `--quick`, each line of a pipe, or what is typed at a terminal."""
    writer = TerminalWriter()
    session = _Session(args, writer, is_chat=command == "chat")
    if args.quick is not None:
        session.answer("".join(_read_stdin_lines()) if args.quick == "-" else args.quick)
    elif sys.stdin.isatty():
        _interact(session, writer)
    else:
        for line in _read_stdin_lines():
            if line.strip():
                session.answer(line.removesuffix("\n"))
    return 0


class TerminalWriter:
    """Writes a model's output: raw to a pipe, and with control characters escaped to a terminal."""

    def __init__(self) -> None:
        self.is_terminal = sys.stdout.isatty()
        self._has_written = False  # Any of the current reply.
        self._is_in_reasoning = False
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")

    def read_line(self, prompt: str) -> str:
        if self.is_terminal:
            return input(prompt)
        print(prompt, end="", file=sys.stderr, flush=True)
        return input()

    def write_reasoning(self, text: str) -> None:
        """Write reasoning dimmed on a terminal, and leave it out of a pipe."""
        if text and self.is_terminal:
            _print_dim(_escape_controls(text), sys.stdout, end="")
            self._has_written = self._is_in_reasoning = True

    def write_content(self, text: str) -> None:
        if not text:
            return
        if self._is_in_reasoning:
            print("\n")
        print(_escape_controls(text) if self.is_terminal else text, end="", flush=True)
        self._has_written = True
        self._is_in_reasoning = False

    def end_reply(self, is_finished: bool) -> None:
        """End the line. A finished reply gets one even if it is empty."""
        if is_finished or self._has_written:
            print(flush=True)
        self._has_written = self._is_in_reasoning = False

    def write_note(self, text: str) -> None:
        _print_dim(escape_control_chars(text), sys.stderr, end="\n")


class _Session:
    """The requests of one command, and for chat the conversation so far."""

    def __init__(self, args: Namespace, writer: TerminalWriter, *, is_chat: bool) -> None:
        self.is_chat = is_chat
        self._args = args
        self._writer = writer
        key = read_api_key(args.api_key)
        self._endpoint = Endpoint(
            url=args.url + ("/chat/completions" if is_chat else "/completions"),
            headers={"Authorization": Secret(f"Bearer {key}")} if key else {},
            proxy=_find_proxy(args.url),
            timeout_seconds=math.inf,
        )
        self.model: str = args.model_name or asyncio.run(self._find_first_model())
        self.clear_history()

    def clear_history(self) -> None:
        system_prompt = self._args.system_prompt
        self._history = [{"role": "system", "content": system_prompt}] if system_prompt else []

    def answer(self, text: str) -> None:
        """Send one turn and print the reply. A turn that fails is left out of the history."""
        body: dict[str, Any] = {"model": self.model, "stream": True}
        if self._args.max_tokens is not None:
            body["max_tokens"] = self._args.max_tokens
        if self._args.stats:
            body["stream_options"] = {"include_usage": True}
        if self.is_chat:
            messages = [*self._history, {"role": "user", "content": text}]
            reply = asyncio.run(self._stream_reply(body | {"messages": messages}))
            self._history = [*messages, {"role": "assistant", "content": reply}]
        else:
            asyncio.run(self._stream_reply(body | {"prompt": text}))

    async def _find_first_model(self) -> str:
        async with ApiClient(self._endpoint) as client:
            try:
                return (await client.list_models(LIST_TIMEOUT_SECONDS))[0].name
            except ApiError as error:
                raise _add_remedy(error, client, "Check --url, or pass --model-name.") from None

    async def _stream_reply(self, body: dict[str, Any]) -> str:
        async with (
            ApiClient(self._endpoint) as client,
            aclosing(client.stream(json.dumps(body).encode())) as chunks,
        ):
            try:
                return await self._print_reply(chunks)
            except ApiError as error:
                raise _add_remedy(error, client) from None

    async def _print_reply(self, chunks: AsyncGenerator[Chunk, None]) -> str:
        """Print a reply as it arrives, and return its content."""
        writer = self._writer
        start_time = time.perf_counter()
        token_times = []
        content = []
        num_tokens = finish_reason = None
        try:
            async for chunk in chunks:
                writer.write_reasoning(chunk.reasoning)
                writer.write_content(chunk.content)
                content.append(chunk.content)
                if chunk.reasoning or chunk.content:
                    token_times.append(chunk.arrival_time)
                if chunk.usage:
                    num_tokens = chunk.usage.get("completion_tokens", num_tokens)
                finish_reason = chunk.finish_reason or finish_reason
        finally:
            writer.end_reply(is_finished=finish_reason is not None)
        if finish_reason == "length" and writer.is_terminal:
            writer.write_note("Cut off by --max-tokens or by the model's context length.")
        if self._args.stats and token_times:
            writer.write_note(
                _format_stats(num_tokens or len(token_times), start_time, token_times)
            )
        return "".join(content)


def _interact(session: _Session, writer: TerminalWriter) -> None:
    """Answer what is typed until Ctrl-D. A failed or interrupted reply ends only its turn."""
    clear_hint = ", /clear forgets the conversation" if session.is_chat else ""
    writer.write_note(f"{session.model}. Ctrl-C stops a reply{clear_hint}, and Ctrl-D exits.")
    for text in _read_typed_turns(writer):
        try:
            if session.is_chat and text.strip() == "/clear":
                session.clear_history()
            else:
                session.answer(text)
        except KeyboardInterrupt:
            writer.write_note("Stopped.")
        except StokerError as error:
            print(f"stoker: {error}", file=sys.stderr)


def _read_typed_turns(writer: TerminalWriter) -> Iterator[str]:
    """Yield each turn that is typed. A line that ends in a backslash continues on the next."""
    with suppress(ImportError):
        import readline  # noqa: F401  It gives input() editing and history.
    lines: list[str] = []
    while True:
        try:
            line = writer.read_line(". " if lines else "> ")
        except EOFError:
            print(file=sys.stderr)
            return
        except KeyboardInterrupt:
            print(file=sys.stderr)
            writer.write_note("Ctrl-D exits.")
            lines = []
            continue
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            text = "\n".join(lines)
            lines = []
            if text.strip():
                yield text


def _read_stdin_lines() -> Iterator[str]:
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as file:
            yield from file
    except UnicodeDecodeError:
        raise StokerError("Standard input is not UTF-8 text.", "Convert it to UTF-8.") from None


def _find_proxy(url: str) -> Secret | None:
    """Return the proxy that the environment sets for a URL.

    aiohttp's `trust_env` would also read ~/.netrc, whose entries conflict with an API key.
    """
    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or proxy_bypass(parts.netloc):
        return None
    return Secret(proxy if "://" in proxy else f"http://{proxy}")


def _add_remedy(error: ApiError, client: ApiClient, default_remedy: str = "") -> StokerError:
    if isinstance(error, Unreachable):
        return StokerError(
            f"Cannot reach {client.address}. {error}", "Start `stoker serve MODEL`, or pass --url."
        )
    if error.status == 401:
        return StokerError(f"{error}\nPass --api-key, or set OPENAI_API_KEY.")
    return StokerError(str(error), default_remedy)


def _format_stats(num_tokens: int, start_time: float, token_times: list[float]) -> str:
    text = f"{num_tokens} tokens; the first in {1000 * (token_times[0] - start_time):.0f} ms"
    if decode_seconds := token_times[-1] - token_times[0]:
        text += f", then {(num_tokens - 1) / decode_seconds:.1f} tokens/s"
    return text


def _escape_controls(text: str) -> str:
    """Escape control characters, except newlines and tabs."""
    return re.sub(r"[^\n\t]+", lambda run: escape_control_chars(run[0]), text.replace("\r", ""))


def _print_dim(text: str, file: TextIO, end: str) -> None:
    console = Console(file=file)
    console.out(text, end=end, style=None if console.no_color else "dim", highlight=False)
