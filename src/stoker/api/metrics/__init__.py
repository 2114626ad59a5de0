"""Prometheus metrics. `exporter.py` serves those declared here and in `engine/metrics.py`."""
