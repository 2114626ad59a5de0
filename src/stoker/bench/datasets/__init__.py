"""The datasets that a benchmark draws its requests from: random, or read from a file."""
