"""Declaring a model's tensors, and reading them from a checkpoint."""
