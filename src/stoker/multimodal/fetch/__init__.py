"""Fetches an image's bytes from a data:, http:, https: or file: URL."""
