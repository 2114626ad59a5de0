"""Dispatches to a command, and turns its outcome into an exit status.

A command's module is imported only when it runs, so that `--help` is quick.
"""

import logging
import os
import select
import sys
from collections.abc import Callable, Sequence

from stoker import __version__
from stoker.args.error_text import did_you_mean, leading_name
from stoker.errors import StokerError, UsageError, describe_lack

OVERVIEW = """\
Stoker: an LLM server that takes vLLM's command lines and clients.

Usage:
  stoker serve MODEL [flags]   Serve a Hugging Face model or a directory over the OpenAI API
  stoker check MODEL [flags]   Check a model and print its memory plan, without serving
  stoker verify MODEL [flags]  Compare a model's output with that of transformers
  stoker chat [flags]          Chat with a running server
  stoker complete [flags]      Get completions from a running server
  stoker run-batch [flags]     Run a file of requests, and resume if interrupted
  stoker bench serve [flags]   Benchmark a running server
  stoker bench latency         Time one batch, with no server
  stoker bench throughput      Time a dataset, with no server
  stoker as-vllm COMMAND...    Run a program with Stoker in place of vLLM
  stoker store VERB DIR        Show, verify or prune a KV store
  stoker collect-env           Print what a bug report needs
  stoker --version

Add --help to a command to see its flags."""

COMMANDS = (
    "serve",
    "check",
    "verify",
    "chat",
    "complete",
    "run-batch",
    "bench serve",
    "bench latency",
    "bench throughput",
    "as-vllm",
    "store",
    "collect-env",
)
UNSUPPORTED_COMMANDS = (
    *("launch", "preload", "snapshot", "download-kernels"),
    *("bench startup", "bench sweep", "bench mm-processor"),
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `stoker` command, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    runs_engine = words[:1] in (["serve"], ["run-batch"])
    run = _run_with_log_relay if runs_engine else _run_command
    return run(lambda: _dispatch(words))


def api_server_main(argv: Sequence[str] | None = None) -> int:
    """Run `python -m stoker.entrypoints.openai.api_server`, which is `serve` with `--model`."""
    from stoker.cli import serve

    words = list(sys.argv[1:] if argv is None else argv)
    return _run_with_log_relay(lambda: serve.main(words, expect_model_flag=True))


def _run_with_log_relay(command: Callable[[], int]) -> int:
    from stoker import logs

    with logs.relay_stderr():
        return _run_command(command)


def _run_command(command: Callable[[], int]) -> int:
    """Run a command. The status is 2 for a usage error, 1 for other errors, or 128 + a signal."""
    try:
        status = command()
        if sys.stdout:
            sys.stdout.flush()  # Raise BrokenPipeError here, not while Python exits.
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
    """Tell `| head` apart from a broken pipe between our processes, which must be reported."""
    poll = select.poll()
    poll.register(1, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


def _dispatch(words: list[str]) -> int:
    match words:
        case ["serve", *rest]:
            from stoker.cli import serve

            return serve.main(rest)
        case ["check", *rest]:
            from stoker.cli import check

            return check.main(rest)
        case ["verify", *rest]:
            from stoker.cli import verify

            return verify.main(rest)
        case ["chat" | "complete" as command, *rest]:
            from stoker.cli import chat

            return chat.main(command, rest)
        case ["run-batch", *rest]:
            from stoker.cli import run_batch

            return run_batch.main(rest)
        case ["as-vllm", *rest]:
            from stoker.cli import as_vllm

            return as_vllm.main(rest)
        case ["store", *rest]:
            from stoker.cli import store

            return store.main(rest)
        case ["collect-env", *_]:
            from stoker.cli import collect_env

            print(collect_env.describe())
        case ["bench", "serve", *rest]:
            from stoker.cli import bench

            return bench.main(rest)
        case ["bench", "latency", *rest]:
            from stoker.cli import bench_offline

            return bench_offline.latency_main(rest)
        case ["bench", "throughput", *rest]:
            from stoker.cli import bench_offline

            return bench_offline.throughput_main(rest)
        case ["-v" | "--version", *_]:
            print(__version__)
        case [] | ["-h" | "--help" | "help", *_] | ["bench"] | ["bench", "-h" | "--help", *_]:
            print(OVERVIEW)
        case [word, *_] if word.startswith("--help="):
            return _dispatch(["serve", word])
        case ["bench", word, *_]:
            raise _unknown_command_error(f"bench {leading_name(word)}")
        case [word, *_]:
            raise _unknown_command_error(leading_name(word))
    return 0


def _unknown_command_error(name: str) -> UsageError:
    if name in UNSUPPORTED_COMMANDS:
        return UsageError(describe_lack(f"the command `{name}`"), "`stoker --help` lists its own.")
    return UsageError(
        f"`{name}` is not a command.{did_you_mean(name, COMMANDS)}",
        "`stoker --help` lists them.",
    )
