"""Multimodal encoders, which turn images into embeddings for a decoder."""


class EncoderError(Exception):
    """An encoder cannot take an item's arrays. It fails that request, and not the worker."""
