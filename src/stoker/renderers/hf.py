"""`resolve_chat_template`, for programs that apply a chat template themselves."""

from typing import Any

from stoker.checkpoint.source import find_tokenizer
from stoker.text.template import load_template
from stoker.tokenizers import TokenizerLike

__all__ = ["resolve_chat_template"]


def resolve_chat_template(
    tokenizer: TokenizerLike,
    chat_template: str | None,
    tools: list[dict[str, Any]] | None,
    *,
    model_config: object = None,
) -> str | None:
    """The Jinja source that `chat_template` is or names, or else the model's, if it has any.

    A tokenizer does not see a processor's template or Stoker's built-in ones, so those come last.
    `model_config` is ignored.
    """
    if chat_template is not None or tokenizer.chat_template:
        source: str = tokenizer.get_chat_template(chat_template, tools=tools)
        return source
    template = load_template(find_tokenizer(tokenizer.name_or_path), {})
    return template.source if template else None
