"""The flags of `stoker chat` and `stoker complete`, which `chat_session.py` then runs."""

import re
from argparse import Namespace
from urllib.parse import urlsplit

from stoker.cli.command_parser import CommandParser, check_server_url

DEFAULT_URL = "http://localhost:8000/v1"


def main(command: str, argv: list[str]) -> int:
    args = _parse_args(command, argv)
    args.url = _normalize_base_url(args.url)
    # Imported late, so that --help and mistakes in the flags do not wait for aiohttp.
    from stoker.cli.chat_session import run

    return run(command, args)


def _parse_args(command: str, argv: list[str]) -> Namespace:
    action = "Chat with" if command == "chat" else "Get completions from"
    parser = CommandParser(
        prog=f"stoker {command}",
        usage="%(prog)s [flags]",
        description=f"{action} a running server. In a pipe, each line is one turn.",
    )
    add = parser.add_argument
    add("--url", default=DEFAULT_URL, help="the server (default: %(default)s)")
    add("--model-name", metavar="NAME", help="default: the first that the server lists")
    add("--api-key", metavar="KEY", help="default: OPENAI_API_KEY")
    add("-q", "--quick", metavar="TEXT", help="answer this and exit; - is all of standard input")
    add("--max-tokens", metavar="N", type=int, help="maximum output tokens (default: the server's)")
    add("--stats", action="store_true", help="report each reply's speed on standard error")
    parser.set_defaults(system_prompt=None)
    if command == "chat":
        add("--system-prompt", metavar="TEXT", help="the conversation's system message")
    return parser.parse(argv, "Pass text with -q, in quotes.")


def _normalize_base_url(text: str) -> str:
    """Return the URL that /completions follows, given a host, a base URL or a whole route."""
    url = text.strip().rstrip("/")
    if "://" not in url:
        url = f"http://{url}"
    check_server_url(url, "--url", f"Write --url {DEFAULT_URL}.", "Use --api-key.")
    return re.sub("(/chat)?/completions$", "", url) if urlsplit(url).path else f"{url}/v1"
