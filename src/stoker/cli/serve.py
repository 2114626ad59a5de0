"""`stoker serve`, and the set-up that it shares with the commands that take its flags."""

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stoker.args.base import Flag
from stoker.cli.help import find_help_topic, format_serve_help

if TYPE_CHECKING:
    from stoker.args.resolve import ResolvedArgs


def main(argv: list[str], *, expect_model_flag: bool = False) -> int:
    if (topic := find_help_topic(argv)) is not None:
        print(format_serve_help(topic))
        return 0
    config = configure(argv, expect_model_flag=expect_model_flag).config

    from stoker.supervisor.server import serve

    return serve(config)


def configure(
    argv: list[str], *, command_flags: Sequence[Flag] = (), expect_model_flag: bool = False
) -> "ResolvedArgs":
    """Resolve the flags and the environment, set up logging, and log the warnings about them."""
    from stoker import logs
    from stoker.args.resolve import resolve

    args = resolve(
        argv, os.environ, command_flags=command_flags, expect_model_flag=expect_model_flag
    )
    logs.configure(args.config.log)
    for notice in args.notices:
        logging.getLogger("stoker.cli").warning("%s", logs.escape_control_chars(notice))
    return args
