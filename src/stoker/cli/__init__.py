"""The commands. vLLM's spellings become one frozen Config here and nowhere else."""
