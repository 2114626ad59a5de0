"""Reads the file of `--api-key-file`: one key on each line, with blank lines and # comments.

Its errors give a line's number and never its text, which may be a key.
"""

import re
from collections.abc import Collection

from stoker.config import Secret
from stoker.config.validation import has_variable
from stoker.errors import UsageError

MAX_BYTES = 64 << 10
MIN_UNTERMINATED_KEY_CHARACTERS = 16

_COMMENT = re.compile(r"(^|\s)#.*")
# What a line would hold if it were a list, a table or a shell's assignment.
_NOT_A_KEY = re.compile(r"""[\s,;"']|^[A-Z_]+=[^=]""")


def read_key_file(path: str) -> bytes:
    """Return the file's bytes. It is opened by name each time, so a new symlink is followed."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"The key file {path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"The key file {path} is larger than the limit of {MAX_BYTES >> 10} KiB.")
    return data


def parse_keys(path: str, data: bytes, in_use: Collection[Secret] = ()) -> tuple[Secret, ...]:
    """Return the file's keys, of which there is at least one. They would replace those `in_use`."""
    lines = data.decode("utf-8-sig", errors="replace").splitlines(keepends=True)
    keys = []
    for number, line in enumerate(lines, 1):
        if not (key := _COMMENT.sub("", line).strip()):
            continue
        if problem := _find_problem(key):
            raise UsageError(
                f"Line {number} of the key file {path} {problem}.",
                "Write one key on each line, in UTF-8, and start a comment with #.",
            )
        if line.endswith(key) and _may_be_cut_short(key, in_use):
            raise UsageError(
                f"The key file {path} seems to be half written.",
                "If its last key is complete, end that line with a newline.",
            )
        keys.append(Secret(key))
    if not keys:
        raise UsageError(f"The key file {path} holds no key.", "Write one key on each line.")
    return tuple(dict.fromkeys(keys))


def _find_problem(key: str) -> str | None:
    if not (key.isascii() and key.expandtabs().isprintable()):
        return "holds a character that is not printable ASCII"
    if has_variable(key, is_secret=True):
        return "holds a variable that nothing has expanded"
    if _NOT_A_KEY.search(key):
        return "holds more than a key: a space, a comma, a semicolon, a quote or NAME="
    return None


def _may_be_cut_short(key: str, in_use: Collection[Secret]) -> bool:
    """Whether a key with no newline after it is new, and short or the start of a key in use.

    A write that was cut short must not leave a key that can be guessed.
    """
    if not in_use or Secret(key) in in_use:
        return False
    is_short = len(key) < MIN_UNTERMINATED_KEY_CHARACTERS
    return is_short or any(each.value.startswith(key) for each in in_use)
