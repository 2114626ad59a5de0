"""In place of `vllm.outputs`."""

from stoker.offline.outputs import CompletionOutput, RequestOutput

__all__ = ["CompletionOutput", "RequestOutput"]
