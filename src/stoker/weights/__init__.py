"""Declaring a model's weights, sharding them over ranks, and loading them from a checkpoint."""
