"""The signatures of thinking blocks. Nothing checks them, but clients drop a block with none."""

import base64
import hashlib

_OMITTED = "omitted:"


def sign(thinking: str, omitted: bool) -> str:
    """Thinking that is not displayed travels in its signature, so the next turn has it."""
    if omitted:
        return _OMITTED + base64.b64encode(thinking.encode()).decode()
    return hashlib.sha256(thinking.encode()).hexdigest()


def omitted_thinking(signature: str) -> str:
    """Empty for a signature that holds none, such as Anthropic's own."""
    if not signature.startswith(_OMITTED):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_OMITTED)).decode()
    except ValueError:
        return ""
