"""In place of `vllm.inputs`."""

from stoker.offline.params import PromptType, TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
