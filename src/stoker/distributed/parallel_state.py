"""The clean-up functions that programs written for vLLM call between two engines."""

import gc


def cleanup_dist_env_and_memory(shutdown_ray: bool = False) -> None:
    """Collect garbage, which shuts down any engine that only a reference cycle keeps alive.

    Any other engine has already shut down when its last reference was dropped.
    """
    gc.collect()


destroy_model_parallel = destroy_distributed_environment = cleanup_dist_env_and_memory
