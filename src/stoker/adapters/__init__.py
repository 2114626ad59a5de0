"""Reads the LoRA adapters that PEFT saves, in a helper process, into anonymous files."""
