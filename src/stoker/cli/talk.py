"""`stoker chat` and `stoker complete`. In a pipe, standard output holds the replies and no more."""

import io
import re
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any
from urllib.parse import urlsplit

from stoker.cli.command_parser import CommandParser, check_server_url, read_api_key
from stoker.cli.screen import Screen
from stoker.errors import StokerError

DEFAULT_URL = "http://localhost:8000/v1"


def main(command: str, argv: list[str]) -> int:
    args = _parse(command, argv)
    url, key = _base_url(args.url), read_api_key(args.api_key)
    from stoker.cli.remote import Remote

    remote, screen = Remote(url, key), Screen()
    model = args.model_name or remote.first_model()
    system = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    history = list(system)

    def answer(text: str) -> None:
        body: dict[str, Any] = {"model": model}
        body |= {"max_tokens": args.max_tokens} if args.max_tokens is not None else {}
        body |= {"stream_options": {"include_usage": True}} if args.stats else {}
        if command == "complete":
            _show(remote.stream("/completions", body | {"prompt": text}), screen, args.stats)
            return
        messages = [*history, {"role": "user", "content": text}]
        chunks = remote.stream("/chat/completions", body | {"messages": messages})
        reply = _show(chunks, screen, args.stats)
        history[:] = [*messages, {"role": "assistant", "content": reply}]

    if args.quick is not None:
        answer(_piped().read() if args.quick == "-" else args.quick)
    elif not sys.stdin.isatty():
        for line in _piped():
            if line.strip():
                answer(line.removesuffix("\n"))
    else:
        clear = ", /clear forgets the conversation" if command == "chat" else ""
        screen.note(f"{model}. Ctrl-C stops a reply{clear}, and Ctrl-D leaves.")
        for text in _typed(screen):
            try:
                if clear and text.strip() == "/clear":
                    history[:] = system
                else:
                    answer(text)
            except KeyboardInterrupt:
                screen.note("Stopped.")
            except StokerError as error:
                print(f"stoker: {error}", file=sys.stderr)
    return 0


def _parse(command: str, argv: list[str]) -> Namespace:
    what = "Chat with" if command == "chat" else "Have text continued by"
    parser = CommandParser(
        prog=f"stoker {command}",
        usage="%(prog)s [flags]",
        description=f"{what} a running server. In a pipe, each line is one turn.",
    )
    add = parser.add_argument
    add("--url", default=DEFAULT_URL, help="the server (default: %(default)s)")
    add("--model-name", metavar="NAME", help="default: the first that the server lists")
    add("--api-key", metavar="KEY", help="default: OPENAI_API_KEY")
    add("-q", "--quick", metavar="TEXT", help="answer this and exit; - is all of standard input")
    add("--max-tokens", metavar="N", type=int, help="the longest reply (default: the server's)")
    add("--stats", action="store_true", help="report each reply's speed on standard error")
    parser.set_defaults(system_prompt=None)
    if command == "chat":
        add("--system-prompt", metavar="TEXT", help="the conversation's first message")
    return parser.parse(argv, "Pass text with -q, in quotes.")


def _base_url(given: str) -> str:
    url = given.strip().rstrip("/")
    url = url if "://" in url else f"http://{url}"
    check_server_url(url, "--url", f"Write --url {DEFAULT_URL}.", "Use --api-key.")
    return re.sub("(/chat)?/completions$", "", url) if urlsplit(url).path else f"{url}/v1"


def _piped() -> io.TextIOWrapper:
    from stoker.checkpoint.files import encoding_of

    data = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
    return io.TextIOWrapper(data, encoding_of(data.peek(4)), "replace")


def _typed(screen: Screen) -> Iterator[str]:
    """A line that ends in a backslash goes on in the next."""
    with suppress(ImportError):
        import readline  # noqa: F401  It gives input() editing and history.
    lines: list[str] = []
    while True:
        try:
            lines.append(screen.ask(". " if lines else "> "))
        except (EOFError, KeyboardInterrupt) as ending:
            print(file=sys.stderr)
            if isinstance(ending, EOFError):
                return
            screen.note("Ctrl-D leaves.")
            lines = []
        else:
            if not lines[-1].endswith("\\"):
                text, lines = "\n".join(line.removesuffix("\\") for line in lines), []
                if text.strip():
                    yield text


def _show(chunks: Any, screen: Screen, stats: bool) -> str:
    """Print a reply as it comes, and return its text."""
    began, times, pieces = time.monotonic(), [], []
    tokens = reason = None
    try:
        with closing(chunks):
            for chunk in chunks:
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                for choice in chunk.get("choices") or ():
                    delta = choice.get("delta") or {"content": choice.get("text")}
                    thought = delta.get("reasoning") or delta.get("reasoning_content") or ""
                    pieces.append(delta.get("content") or "")
                    screen.write(thought, reasoning=True)
                    screen.write(pieces[-1])
                    times += [time.monotonic()] if thought or pieces[-1] else []
                    reason = choice.get("finish_reason") or reason
    finally:
        screen.end_reply(always=reason is not None)
    if reason == "length" and screen.is_terminal:
        screen.note("Cut off by --max-tokens or by the model's context.")
    if stats and times:
        tokens, seconds = tokens or len(times), times[-1] - times[0]
        speed = f", then {(tokens - 1) / seconds:.1f} tokens/s" if seconds else ""
        screen.note(f"{tokens} tokens; the first in {1000 * (times[0] - began):.0f} ms{speed}")
    return "".join(pieces)
