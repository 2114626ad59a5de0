"""Accelerator devices: discovery, memory, streams, CUDA graphs and collectives. No kernels."""
