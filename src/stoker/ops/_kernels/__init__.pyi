# The extension is one flat module. Only its types are split by job.
# ruff: noqa: F403, F405
from stoker.ops._kernels.base import *
from stoker.ops._kernels.groups import *
from stoker.ops._kernels.layers import *
from stoker.ops._kernels.matrices import *
from stoker.ops._kernels.sampling import *

class Device(MatrixCalls, LayerCalls, SamplingCalls, GroupCalls):
    def __init__(self, isa: str, threads: int, counter: int, /) -> None: ...
    def record(self, into: Recording | None, /) -> None: ...
    def replay(self, recording: Recording, /) -> None: ...
