"""The routes for training loops, which VLLM_SERVER_DEV_MODE turns on."""
