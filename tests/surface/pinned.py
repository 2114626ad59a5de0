"""Compares what Stoker exposes with the lists in `expected/`. Additions pass; removals fail.

A list has `[sections]` of lines like `subject: word word`. Each pair of a subject and a word is one
fact that must still hold. To pin something new, add its word.
"""

from collections import defaultdict
from pathlib import Path

ADVICE = (
    "Programs that follow the docs rely on this. Restore it, or put the upgrade step in "
    "CHANGELOG.md and then change the expectation in tests/surface."
)
EXPECTED = Path(__file__).with_name("expected")
# Keys whose values clients branch on.
ENUM_KEYS = {"object", "type", "role", "status", "finish_reason", "stop_reason", "code", "param"}
VERSION_KEYS = {"format", "format_version", "stoker_format_version", "version"}
JSON_TYPES = {bool: "bool", int: "number", float: "number", str: "string", list: "array"}


def read_expected(name, section):
    """The facts of one section of `expected/NAME.txt`."""
    sections = defaultdict(set)
    for line in (EXPECTED / f"{name}.txt").read_text().splitlines():
        if line.startswith("["):
            facts = sections[line.strip("[]")]
        elif line and not line.startswith("#"):
            subject, words = line.split(": ")
            facts.update((subject, word) for word in words.split())
    assert sections[section], f"{name}.txt has no section [{section}]"
    return sections[section]


def assert_facts_hold(expected, found):
    missing = [f"  {subject}: {word}" for subject, word in sorted(expected - found)]
    assert not missing, "\n".join(["Removed or changed:", *missing, ADVICE])


def assert_pinned(name, section, found):
    assert_facts_hold(read_expected(name, section), found)


def json_facts(value, path="$"):
    """The keys of each object in a JSON value, as `key`, `key:type` and, for enums, `key=value`."""
    facts = set()
    if isinstance(value, list):
        for item in value:
            facts |= json_facts(item, f"{path}[]")
    elif isinstance(value, dict):
        if isinstance(value.get("type"), str) and path.endswith("[]"):
            path += f"({value['type']})"  # Tells apart the kinds of events, items and blocks.
        for key, item in value.items():
            facts.add((path, key))
            if item is not None:
                facts.add((path, f"{key}:{JSON_TYPES.get(type(item), 'object')}"))
            if (key in ENUM_KEYS and isinstance(item, str | int)) or (
                key in VERSION_KEYS and isinstance(item, int)
            ):
                facts.add((path, f"{key}={item}"))
            facts |= json_facts(item, f"{path}.{key}")
    return facts
