"""The image processors: one module for each multimodal model family."""
