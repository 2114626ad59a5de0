"""LoRA adapters in the engine: those that clients name, and those of the Python API."""
