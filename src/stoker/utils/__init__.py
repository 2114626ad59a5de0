"""The helpers of `vllm.utils` that programs written for vLLM import."""

import uuid

from stoker.utils.argparse_utils import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser", "random_uuid"]


def random_uuid() -> str:
    return uuid.uuid4().hex
