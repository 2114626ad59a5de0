"""Accelerators: finding one, its memory, its streams and its graphs. No arithmetic."""
