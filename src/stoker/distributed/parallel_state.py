"""What programs written for vLLM call between one engine and the next, to get its memory back."""

import gc


def cleanup_dist_env_and_memory(shutdown_ray: bool = False) -> None:
    """An engine ends with its last reference, so only one that a cycle holds is left to end."""
    gc.collect()


destroy_model_parallel = destroy_distributed_environment = cleanup_dist_env_and_memory
