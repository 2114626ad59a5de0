"""Between text and token ids: the tokenizer, chat templates, decoding and output parsers."""
