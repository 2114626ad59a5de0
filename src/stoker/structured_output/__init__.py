"""Which tokens may come next under a schema, a regex, a grammar or a budget for reasoning."""
