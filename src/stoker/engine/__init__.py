"""The part of the engine that runs in an API server, or in a program that holds an `LLM`.

A request goes through `chat` (if it is a conversation), `input_processor` and `journal` to a
worker. Its tokens come back through `request_stream` and `output_processor`. Nothing here imports
torch or knows about HTTP.
"""
