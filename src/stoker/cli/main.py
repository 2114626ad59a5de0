"""The commands and their exit statuses. Each imports what it needs only when it runs."""

import logging
import os
import select
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from stoker import __version__
from stoker.cli.wording import name_in, suggestion
from stoker.errors import StokerError, UsageError

if TYPE_CHECKING:
    from stoker.config import Config

OVERVIEW = """\
Stoker: an LLM server that takes vLLM's command lines and clients.

Usage:
  stoker serve MODEL [flags]   Serve a hub id or a folder over the OpenAI API
  stoker check MODEL [flags]   Check a model and print its memory plan, without serving
  stoker chat [flags]          Chat with a running server
  stoker complete [flags]      Have a running server continue a text
  stoker run-batch [flags]     Run a file of requests, and resume if interrupted
  stoker bench serve [flags]   Measure a running server
  stoker store VERB DIR        Show, verify or prune a KV store
  stoker collect-env           Print what a bug report needs
  stoker --version

Add --help to a command to see its flags."""

_USE_BENCH_SERVE = "Start `stoker serve MODEL` and measure it with `stoker bench serve`."
UNBUILT_COMMANDS = {
    "bench latency": _USE_BENCH_SERVE,
    "bench throughput": _USE_BENCH_SERVE,
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    runs_engine = words[:1] in (["serve"], ["run-batch"])
    run = _with_log_relay if runs_engine else _exit_status
    return run(lambda: _dispatch(words))


def api_server_main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    return _with_log_relay(lambda: _serve(words, expect_model_flag=True))


def _with_log_relay(command: Callable[[], int]) -> int:
    from stoker import logs

    with logs.relayed():
        return _exit_status(command)


def _exit_status(command: Callable[[], int]) -> int:
    try:
        status = command()
        if sys.stdout:
            sys.stdout.flush()  # A closed pipe must show here, not while Python exits.
    except StokerError as error:
        _print_error(error)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        if not _stdout_is_closed():
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
        return 141
    return status


def _print_error(error: StokerError) -> None:
    from stoker import logs

    if logs.is_json():
        logging.getLogger("stoker").critical("%s", error)
    else:
        print(f"stoker: {error}", file=sys.stderr)


def _stdout_is_closed() -> bool:
    """Tells `| head` from a broken channel of ours, which must not pass in silence."""
    poll = select.poll()
    poll.register(1, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


def _dispatch(words: list[str]) -> int:
    match words:
        case ["serve", *rest]:
            return _serve(rest)
        case ["check", *rest]:
            return _check(rest)
        case ["chat" | "complete" as command, *rest]:
            from stoker.cli.talk import main as talk

            return talk(command, rest)
        case ["run-batch", *rest]:
            return _run_batch(rest)
        case ["store", *rest]:
            from stoker.cli.store import main as store

            return store(rest)
        case ["collect-env", *_]:
            from stoker.cli.collect_env import describe

            print(describe())
        case ["bench", "serve", *rest]:
            from stoker.cli.bench import main as bench_serve

            return bench_serve(rest)
        case ["-v" | "--version", *_]:
            print(__version__)
        case [] | ["-h" | "--help" | "help", *_] | ["bench"] | ["bench", "-h" | "--help", *_]:
            print(OVERVIEW)
        case [word, *_] if word.startswith("--help="):
            return _serve([word])
        case ["bench", word, *_]:
            raise _no_such_command(f"bench {name_in(word)}")
        case [word, *_]:
            raise _no_such_command(name_in(word))
    return 0


def _no_such_command(name: str) -> UsageError:
    if name in UNBUILT_COMMANDS:
        return UsageError(f"`stoker {name}` is not supported.", UNBUILT_COMMANDS[name])
    commands = (
        "serve",
        "check",
        "chat",
        "complete",
        "run-batch",
        "bench serve",
        "store",
        "collect-env",
    )
    return UsageError(
        f"`{name}` is not a command.{suggestion(name, commands)}",
        "`stoker --help` lists them.",
    )


def _serve(words: list[str], *, expect_model_flag: bool = False) -> int:
    from stoker.cli.help import asked_topic, serve_help

    if (topic := asked_topic(words)) is not None:
        print(serve_help(topic))
        return 0

    config = _configure(words, expect_model_flag)

    from stoker.supervisor.server import serve

    return serve(config)


def _check(words: list[str]) -> int:
    from stoker.cli import check
    from stoker.cli.help import asked_topic

    if not words or asked_topic(words) is not None:
        print(check.HELP)
        return 0
    rest, as_json, memory = check.split_own_flags(words)
    return check.run(_configure(rest), as_json, memory)


def _run_batch(words: list[str]) -> int:
    from stoker.cli import run_batch
    from stoker.cli.help import asked_topic, serve_help

    if (topic := asked_topic(words)) is not None or not words:
        print(serve_help(topic) if topic else run_batch.HELP)
        return 0
    rest, input_name, output_name, notices = run_batch.split_own_flags(words)
    config = _configure(rest, expect_model_flag=True)
    for notice in notices:
        logging.getLogger("stoker.cli").warning("%s", notice)
    return run_batch.run(config, input_name, output_name)


def _configure(words: list[str], expect_model_flag: bool = False) -> "Config":
    from stoker import logs
    from stoker.cli.resolve import resolve

    config, notices = resolve(words, os.environ, expect_model_flag=expect_model_flag)
    logs.configure(config.log)
    for notice in notices:
        logging.getLogger("stoker.cli").warning("%s", logs.printable(notice))
    return config
