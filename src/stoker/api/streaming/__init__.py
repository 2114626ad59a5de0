"""Runs a request on the engine and writes its output, as one JSON body or as server-sent events."""
