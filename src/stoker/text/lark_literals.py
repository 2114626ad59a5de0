"""String literals in llguidance's Lark syntax, for tool parsers and structured outputs."""

import json


def literal(text: str) -> str:
    """Quote text as a Lark string: a JSON string in which DEL is escaped too."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
