"""Text as a string of llguidance's Lark."""

import json


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
