"""Decodes untrusted image files, and estimates the cost of that before doing it."""
