"""Harmony, the chat format of gpt-oss, in which a turn is several messages on named channels.

Reasoning, content and calls alternate freely there, so one parser reads the whole turn in place of
a reasoning parser and a tool parser. `header` has the syntax, `parser` reads an output, `grammar`
constrains one, and `adapter` renders a prompt with the rewrites in `history` and `tools`.
"""
