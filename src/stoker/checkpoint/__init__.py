"""Finding a model and reading what describes it, without torch."""
