"""The import path `vllm.distributed.weight_transfer`: a trainer's end of weight updates.

The names are vLLM's, and so speak of NCCL. The tensors travel over TCP, from any device.
"""
