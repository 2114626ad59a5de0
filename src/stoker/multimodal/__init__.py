"""Multimodal inputs: from an image's URL in a request to the pixels and positions of the prompt."""
