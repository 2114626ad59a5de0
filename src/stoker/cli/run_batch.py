"""`stoker run-batch`: run a file of requests with an engine of its own."""

import logging
from collections.abc import Mapping
from typing import Any

from stoker.args.base import Flag
from stoker.args.flags import INPUT_FILE, OUTPUT_FILE, RUN_BATCH_FLAGS
from stoker.cli.help import find_help_topic, format_command_help, format_serve_help
from stoker.cli.serve import configure
from stoker.errors import UsageError

log = logging.getLogger(__name__)

DESCRIPTION = """\
Usage: stoker run-batch -i INPUT -o OUTPUT --model MODEL [flags of stoker serve]

Runs a file of requests in OpenAI's batch format, with an engine of its own. If it is interrupted,
the same command resumes it. Earlier results that no longer match the input, the weights or the
flags are moved to OUTPUT.superseded."""


def main(argv: list[str]) -> int:
    if topic := find_help_topic(argv):
        print(format_serve_help(topic))
        return 0
    if topic is not None or not argv:
        print(format_command_help(DESCRIPTION, RUN_BATCH_FLAGS))
        return 0
    args = configure(argv, command_flags=RUN_BATCH_FLAGS, expect_model_flag=True)
    input_name = _required_file(args.values, INPUT_FILE)
    output_name = _required_file(args.values, OUTPUT_FILE)
    if "://" in output_name:
        raise UsageError(
            "--output-file cannot be a URL, since a run resumes from it.",
            "Write to a file, and upload that.",
        )

    from stoker.batch.runner import run_batch

    try:
        return run_batch(args.config, input_name, output_name)
    except KeyboardInterrupt:
        log.warning("Interrupted. Run the same command again to resume")
        raise


def _required_file(values: Mapping[Flag, Any], flag: Flag) -> str:
    if flag not in values:
        raise UsageError(f"run-batch needs {flag.names[1]} FILE.", "See `stoker run-batch --help`.")
    return str(values[flag])
