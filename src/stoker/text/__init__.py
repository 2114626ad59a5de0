"""Tokenizer, detokenizer, chat templates, stop strings, the reasoning parser and tool parsers."""
