"""Structured output: token bitmasks for JSON schemas, regexes, grammars and thinking budgets.

llguidance computes the bitmasks, in helper processes. An API server checks new grammars and
finished outputs through `checker`, and a worker gets its bitmasks through `matchers`. Both own a
`pool` of `helper` processes, which a `fork_server` starts. In a helper, `compiler` turns a grammar
into a matcher, and `grammar_state` follows one sequence through it.
"""
