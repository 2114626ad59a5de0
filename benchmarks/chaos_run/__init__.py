"""The parts of the chaos test, benchmarks/chaos.py."""
