"""Command lines from real vLLM deployments, with only paths, hosts and ports changed."""

from tests.support import quantizers
from tests.support.tiny import write_checkpoint

COMMAND_LINES = {
    "glm4": """--served-model-name GLM-Z1-32B-0414 --api-key KEY --tensor-parallel-size 4
        --max-model-len 16384 --gpu-memory-utilization 0.95 --enable-prefix-caching
        --enable-chunked-prefill --trust-remote-code --host 127.0.0.1""",
    "gemma3": """--dtype bfloat16 --tensor-parallel-size 4 --gpu-memory-utilization 0.88
        --max-model-len 36864 --max-num-seqs 256 --max-num-batched-tokens 131072
        --enable-chunked-prefill --enable-prefix-caching --enforce-eager --trust-remote-code""",
    "glm_moe_dsa": """--served-model-name glm-5 --quantization ascend --trust-remote-code
        --seed 1024 --tensor-parallel-size 4 --data-parallel-size 2 --enable-expert-parallel
        --api-server-count 2 --max-model-len 16384 --enforce-eager --no-enable-prefix-caching
        --enable-chunked-prefill --enable-auto-tool-choice --tool-call-parser glm47
        --kv-transfer-config '{"kv_connector": "UCMConnector", "kv_role": "kv_consumer",
        "kv_connector_module_path": "ucm.integration.vllm.ucm_connector",
        "kv_connector_extra_config": {"UCM_CONFIG_FILE": "mount/ucm_config/ucm_config.yaml"}}' """,
}
UCM = """\
ucm_connectors:
  - ucm_connector_name: "UcmPipelineStore"
    ucm_connector_config:
      store_pipeline: "Cache|Posix"
      storage_backends: "mount"
      io_direct: false
      cache_buffer_capacity_gb: 128
      # posix_capacity_gb: 1024
"""


def prepare(directory, family):
    """Write the files that a command line needs in `directory`, and return its tiny model."""
    model = write_checkpoint(directory / "model", family, max_position_embeddings=36864)
    if "UCM" in COMMAND_LINES[family]:
        settings = directory / "mount/ucm_config"
        settings.mkdir(parents=True)
        (settings / "ucm_config.yaml").write_text(UCM)
    if "ascend" in COMMAND_LINES[family]:
        model, _ = quantizers.write_twins(model, directory, "ascend-W4A8_DYNAMIC")
    return model
