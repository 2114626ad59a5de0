"""The back end for Ascend NPUs."""

from collections.abc import Sequence

from torch import Tensor

from stoker.config import CacheDtype
from stoker.errors import UsageError
from stoker.ipc.engine_messages import Logprobs
from stoker.ipc.heartbeat import Heartbeat
from stoker.ops.interface import (
    CacheSpec,
    Device,
    LogprobRequest,
    Ops,
    SamplerOutput,
    SamplingMetadata,
)
from stoker.ops.reference import ReferenceOps


class AscendOps(ReferenceOps):
    """The reference operations on an NPU. Sampling runs on the host, which has 64-bit floats."""

    def __init__(self, device: Device, host: Ops) -> None:
        super().__init__(1, device)
        self.description = (
            f"{device.torch_device} ({device.name}) with reference operations (untuned)"
        )
        self._host = host
        host.finalize_weights()  # Its threads would not survive a fork.

    def start(self, heartbeat: Heartbeat) -> None:
        super().start(heartbeat)
        self._host.start(heartbeat)

    def cache_bytes(self, spec: CacheSpec, dtype: CacheDtype) -> int:
        if dtype == "fp8":
            raise UsageError("An NPU cannot hold an fp8 cache.", "Leave out --kv-cache-dtype.")
        return super().cache_bytes(spec, dtype)

    def sample_with_logprobs(
        self,
        logits: Tensor,
        metadata: Sequence[SamplingMetadata],
        logprob_requests: Sequence[LogprobRequest],
        keep_processed: bool,
        normalize: bool,
    ) -> SamplerOutput:
        tokens, wait = self._host.sample_with_logprobs(
            self._to_host(logits), metadata, logprob_requests, keep_processed, normalize
        )
        return SamplerOutput(self.device.upload(tokens), wait)

    def sample(
        self, logits: Tensor, metadata: Sequence[SamplingMetadata], keep_processed: bool = False
    ) -> list[int]:
        rows = self._to_host(logits)
        tokens = self._host.sample(rows, metadata, keep_processed)
        if keep_processed or any(
            params.grammar_bitmask for params in metadata
        ):  # Both change the logits in place.
            self.device.upload(rows, logits)
        return tokens

    def compute_logprobs(
        self, logits: Tensor, logprob_requests: Sequence[LogprobRequest], normalize: bool = True
    ) -> list[Logprobs]:
        return self._host.compute_logprobs(self._to_host(logits), logprob_requests, normalize)

    def _to_host(self, logits: Tensor) -> Tensor:
        return self.device.download(logits).wait()
