"""In place of `vllm.utils`."""

import uuid

from stoker.entrypoints.engine_args import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser", "random_uuid"]


def random_uuid() -> str:
    return uuid.uuid4().hex
