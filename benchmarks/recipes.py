"""Run the flag checks of `stoker serve` on many command lines, such as those of vLLM's recipes.

FILE is a JSON list of objects with a name, a kind, a model, args and optionally env. No model is
read, so a line that passes may still name a family, a weight format or a chat template that is
refused at start-up. Relative paths in a line are resolved from the working directory.

With --configs, each default line also goes through `stoker check`, on the config of its model_type
whose directory is named most like its model. A line with no such config is left out.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

import msgspec

from stoker.args.arg_types import CHAT_TEMPLATE
from stoker.args.parser import SERVE_PARSER, RawArg
from stoker.args.resolve import resolve_parsed
from stoker.checkpoint.files import read_json_object
from stoker.errors import UsageError
from stoker.progress import print_status

STAND_IN_TEMPLATE = "{{ messages }}"
DEVICE_MEMORY = "4000G"  # A config may be that of a larger model than the line's.


class Recipe(msgspec.Struct):
    """One command line: `stoker serve MODEL ARGS`, in an environment that has only `env`."""

    name: str
    kind: str
    model: str
    args: list[str]
    env: dict[str, str] = {}
    model_type: str | None = None


class Outcome(NamedTuple):
    """What the flag checks say of one recipe."""

    recipe: Recipe
    refusal: str | None  # Of the line as it is written.
    needs_template: bool  # It is refused, and passes with a stand-in for its chat template file.


def check(recipe: Recipe) -> Outcome:
    refusal = find_refusal(recipe, with_stand_in=False)
    needs_template = refusal is not None and find_refusal(recipe, with_stand_in=True) is None
    return Outcome(recipe, refusal, needs_template)


def find_refusal(recipe: Recipe, *, with_stand_in: bool) -> str | None:
    try:
        parsed = SERVE_PARSER.parse([recipe.model, *recipe.args])
        if with_stand_in:
            parsed = parsed._replace(args=[replace_template(arg) for arg in parsed.args])
        resolve_parsed(parsed, recipe.env, expect_model_flag=False)
    except UsageError as error:
        return str(error)
    return None


def replace_template(arg: RawArg) -> RawArg:
    return arg._replace(values=(STAND_IN_TEMPLATE,)) if arg.flag.arg_type is CHAT_TEMPLATE else arg


def check_on_config(recipe: Recipe, directories: Sequence[Path]) -> Outcome:
    """Run `stoker check` with the line's flags, on the config that is named most like its model."""
    directory = max(directories, key=lambda d: SequenceMatcher(a=d.name, b=recipe.model).ratio())
    refusal, needs_template = check(recipe)[1:]
    if refusal and not needs_template:
        return Outcome(recipe, refusal, needs_template=False)
    command = [sys.executable, "-m", "stoker", "check", str(directory), *recipe.args]
    command += ["--device-memory", DEVICE_MEMORY]
    if needs_template:
        command[command.index("--chat-template") + 1] = STAND_IN_TEMPLATE
    done = subprocess.run(command, env=os.environ | recipe.env, capture_output=True, text=True)
    if done.returncode:
        return Outcome(recipe, f"On {directory.name}: {done.stderr.strip()}", needs_template=False)
    return Outcome(recipe, refusal, needs_template)


def check_on_configs(recipes: Sequence[Recipe], root: Path) -> list[Outcome]:
    by_model_type: dict[str | None, list[Path]] = {}
    for path in sorted(root.glob("*/config.json")):
        by_model_type.setdefault(read_json_object(path)["model_type"], []).append(path.parent)
    return [
        check_on_config(recipe, by_model_type[recipe.model_type])
        for recipe in recipes
        if recipe.kind == "default" and recipe.model_type in by_model_type
    ]


def format_shares(outcomes: Sequence[Outcome]) -> str:
    rows = [
        "| Kind | Lines | Pass as written | Pass only with a stand-in chat template | Refused |",
        "|---|--:|--:|--:|--:|",
    ]
    for kind in dict.fromkeys(outcome.recipe.kind for outcome in outcomes):
        of_kind = [outcome for outcome in outcomes if outcome.recipe.kind == kind]
        passed = sum(outcome.refusal is None for outcome in of_kind)
        with_stand_in = sum(outcome.needs_template for outcome in of_kind)
        counts = (passed, with_stand_in, len(of_kind) - passed - with_stand_in)
        cells = [f"{count} ({count / len(of_kind):.1%})" for count in counts]
        rows.append(f"| {kind} | {len(of_kind)} | {' | '.join(cells)} |")
    return "\n".join(rows)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", metavar="FILE", type=Path)
    parser.add_argument("--configs", type=Path, help="a directory of NAME/config.json files")
    args = parser.parse_args(argv)
    path = args.file
    try:
        recipes = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=list[Recipe])
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        print_status(f"Cannot read command lines from {path}: {error}.")
        return 1
    if args.configs:
        outcomes = check_on_configs(recipes, args.configs)
    else:
        outcomes = [check(recipe) for recipe in recipes]
    for recipe, refusal, _ in outcomes:
        if refusal:
            print(f"{recipe.name} ({recipe.kind})\n        {refusal}\n")
    print(format_shares(outcomes))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
