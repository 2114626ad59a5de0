"""Prometheus metrics. `definitions.py` declares every one, and `exporter.py` serves them."""
