"""Pooling models: the encoders, and the heads that make embeddings and scores."""
