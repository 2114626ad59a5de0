"""Runs pooling models: a text encoder's engine core, and the runner of a decoder that pools."""
