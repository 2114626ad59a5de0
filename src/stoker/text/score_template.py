"""The template that writes a query and a document as one prompt, for a decoder that reranks."""

import re
from collections.abc import Mapping
from typing import Any

from stoker.errors import RequestError
from stoker.text.template import ChatTemplate, TemplateFailed

# For clients that write the model's whole prompt themselves, around the query and the document.
CONCATENATION = ChatTemplate("{% for message in messages %}{{ message.content }}{% endfor %}", {})

_QUERY_PROBE = "\ue000query\ue000"
_DOCUMENT_PROBE = "\ue000document\ue000"
_RESERVED_VARIABLES = ("messages", "add_generation_prompt")


class ScoreTemplate:
    """A Jinja template over any system message, and then one each of `query` and `document`."""

    def __init__(self, template: ChatTemplate, variables: Mapping[str, Any], system: str) -> None:
        self._template = template
        self._variables = {k: v for k, v in variables.items() if k not in _RESERVED_VARIABLES}
        self._first_messages = [{"role": "system", "content": system}] if system else []
        text = self.render(_QUERY_PROBE, _DOCUMENT_PROBE)
        if _QUERY_PROBE not in text or _DOCUMENT_PROBE not in text:
            raise RequestError(
                "The chat template leaves out the query or the document, so it cannot score.",
                "Start the server with a --chat-template that writes the messages whose roles are "
                "query and document.",
            )
        # What it writes before the first of the two texts, and after the last.
        self.prefix, *_, self.suffix = re.split(f"{_QUERY_PROBE}|{_DOCUMENT_PROBE}", text)

    def render(self, query: str, document: str) -> str:
        messages = [
            *self._first_messages,
            {"role": "query", "content": query},
            {"role": "document", "content": document},
        ]
        try:
            return self._template.render(messages, add_generation_prompt=False, **self._variables)
        except TemplateFailed as error:
            raise RequestError(
                f"The chat template failed on a query and a document: {str(error)[:300]}."
            ) from None
