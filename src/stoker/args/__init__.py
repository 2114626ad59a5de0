"""Turns vLLM's flags, config file, environment variables and keywords into one frozen `Config`.

`flags.py` and `envs.py` are the tables, `parser.py` splits a command line, and `resolve.py`
validates the result and builds the `Config`.
"""
