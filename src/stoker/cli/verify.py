"""`stoker verify`: compare Stoker with transformers on a model's own weights."""

import msgspec

from stoker.args import arg_types
from stoker.args.base import supported
from stoker.args.flags import JSON_OUTPUT
from stoker.cli.help import find_help_topic, format_command_help, format_serve_help
from stoker.cli.serve import configure
from stoker.config import Config
from stoker.errors import UsageError
from stoker.verify.job import Job
from stoker.verify.launcher import verify_in_child
from stoker.verify.report import format_report

DESCRIPTION = """\
Usage: stoker verify MODEL [--json] [flags of stoker serve]

Runs a few prompts through Stoker with these flags, and then through transformers on the same
weights and device. Compares the chat template, the token ids and the logprobs, and names the first
layer and operation that differ. The exit status is 0 if they agree, and 1 if they do not.

transformers gets the checkpoint as it is stored, so a flag that changes the model counts as a
difference unless you pass --accept-overrides."""

REFERENCE_MODEL = supported(
    "--reference-model",
    arg_types.MODEL,
    "",
    "The checkpoint that transformers loads, such as the original of an edited or quantized copy",
)
ACCEPT_OVERRIDES = supported(
    "--accept-overrides",
    arg_types.SWITCH,
    "",
    "Give --hf-overrides, --chat-template and --tokenizer to transformers too",
)
NUM_LAYERS = supported(
    "--num-layers",
    arg_types.COUNT,
    "",
    "Compare only the first N layers; by default all, or a few of each kind if they do not fit",
)
VERIFY_FLAGS = (JSON_OUTPUT, REFERENCE_MODEL, ACCEPT_OVERRIDES, NUM_LAYERS)


def main(argv: list[str]) -> int:
    if topic := find_help_topic(argv):
        print(format_serve_help(topic))
        return 0
    if topic is not None or not argv:
        print(format_command_help(DESCRIPTION, VERIFY_FLAGS))
        return 0
    args = configure(argv, command_flags=VERIFY_FLAGS)
    _check_can_compare(args.config)
    report = verify_in_child(
        Job(
            args.config,
            reference_model=args.values.get(REFERENCE_MODEL),
            accept_overrides=args.values.get(ACCEPT_OVERRIDES, False),
            num_layers=args.values.get(NUM_LAYERS),
        )
    )
    if args.values.get(JSON_OUTPUT):
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        print(format_report(report))
    return 0 if report.verdict == "pass" else 1


def _check_can_compare(config: Config) -> None:
    if config.model.dummy_weights:
        raise UsageError(
            "--load-format dummy reads no weights, so there is nothing to verify.", "Leave it out."
        )
    if config.model.skip_tokenizer_init:
        raise UsageError(
            "stoker verify needs a tokenizer for its prompts.",
            "Leave out --skip-tokenizer-init. If the model has none, name one with --tokenizer.",
        )
