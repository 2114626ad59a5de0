"""The settings that /server_info reports, under vLLM's names."""

from stoker.api.wire import Json
from stoker.config import Config
from stoker.ipc.model_info import ModelInfo


def describe_config(config: Config, model_info: ModelInfo) -> Json:
    """The settings that trainers check. Each is named here, so that no secret can be among them."""
    parallel, lora = config.parallel, config.lora
    return {
        "model_config": {
            "model": config.model.name,
            "served_model_name": config.served_model_names[0],
            "dtype": f"torch.{model_info.dtype}",
            "quantization": model_info.quantization,
            "max_model_len": model_info.max_model_len,
            "seed": config.sampling.seed,
            "logprobs_mode": config.sampling.logprobs_mode,
            "enable_sleep_mode": True,
            "return_sampling_mask": False,
        },
        "parallel_config": {
            "tensor_parallel_size": parallel.tensor_parallel_size,
            "pipeline_parallel_size": parallel.pipeline_parallel_size,
            "data_parallel_size": parallel.data_parallel_size,
            "world_size": parallel.world_size,
        },
        "scheduler_config": {"max_num_seqs": config.scheduler.max_num_seqs},
        "lora_config": lora and {"max_loras": lora.max_loras, "max_lora_rank": lora.max_lora_rank},
        # Under `stoker as-vllm`, a trainer's NCCL functions send what this server receives.
        "weight_transfer_config": {"backend": "nccl"},
    }
