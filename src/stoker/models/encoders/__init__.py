"""Multimodal encoders, which turn images into embeddings for a decoder."""
