"""In place of `vllm.utils.argparse_utils`."""

from stoker.entrypoints.engine_args import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
