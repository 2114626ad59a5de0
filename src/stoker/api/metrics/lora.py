"""`vllm:lora_requests_info`, by which routers find a server that has an adapter in use."""

import time

from stoker.api.metrics.aggregator import Samples
from stoker.config import LoraConfig
from stoker.engine.metrics import Family, gauge


def lora_requests_info(config: LoraConfig, requests: Samples) -> Family:
    """Derive vLLM's one series from `stoker_lora_requests`, once that covers all API servers."""
    series = [dict(labels) for _, labels in requests]
    labels = {"max_lora": str(config.max_loras)}
    for state in ("running", "waiting"):
        names = sorted(each["lora_name"] for each in series if each["state"] == state)
        labels[f"{state}_lora_adapters"] = ",".join(names)
    return gauge(
        "vllm:lora_requests_info",
        "The adapters that requests have, in the labels. The value is the time.",
        [(labels, time.time())],
    )
