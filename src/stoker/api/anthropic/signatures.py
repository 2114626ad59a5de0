"""The signatures of thinking blocks. Nothing checks them, but clients drop a block with none."""

import base64
import hashlib

_OMITTED_PREFIX = "omitted:"


def sign(thinking: str, is_omitted: bool) -> str:
    """Make a thinking block's signature.

    Reasoning that is not displayed is encoded in it, so that the next turn still has it.
    """
    if is_omitted:
        return _OMITTED_PREFIX + base64.b64encode(thinking.encode()).decode()
    return hashlib.sha256(thinking.encode()).hexdigest()


def thinking_from_signature(signature: str) -> str:
    """Decode the reasoning in a signature. It is empty for any other, such as Anthropic's own."""
    if not signature.startswith(_OMITTED_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_OMITTED_PREFIX)).decode()
    except ValueError:
        return ""
