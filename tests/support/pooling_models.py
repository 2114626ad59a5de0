"""A pooling model in the test's own process, set up from a command line."""

import os
import shlex

import numpy as np

from stoker.args.resolve import resolve
from stoker.ipc.engine_messages import ResolvedPooling
from stoker.ipc.heartbeat import Heartbeat
from stoker.worker.setup import set_up_worker
from tests.support.in_process import make_pooling_request, run_requests


def set_up(directory, flags=""):
    """Declare the model and plan its memory, as `stoker serve DIRECTORY FLAGS` would."""
    argv = [str(directory), "--device", "cpu", "--num-gpu-blocks-override", "256"]
    config = resolve([*argv, *shlex.split(flags)], {"OMP_NUM_THREADS": "2"}).config
    return set_up_worker(config, [directory])


class LoadedModel:
    """A loaded model and its engine core."""

    def __init__(self, directory, flags=""):
        setup = set_up(directory, flags)
        heartbeat = Heartbeat()
        os.close(heartbeat.fd)
        sources = setup.open_weights([directory])
        setup.read_tensors(sources, heartbeat.tick)
        self.identity = setup.load_matrices(sources, heartbeat.tick)
        self.checksums = setup.tensor_checksums(sources)
        setup.initialize_cache(heartbeat)
        self.info = setup.model_info.pooling
        self.max_model_len = setup.plan.max_model_len
        self._core = setup.make_engine_core(heartbeat)

    def pool(self, sequences, **fields):
        """Each sequence's result, with the model's own defaults for the fields not given."""
        info = self.info
        defaults = {"use_activation": info.use_activation, "dimensions": info.dimensions}
        pooling = ResolvedPooling(**defaults | {"task": info.tasks[0]} | fields)
        requests = [make_pooling_request(i, ids, pooling) for i, ids in enumerate(sequences)]
        arrays = [output.pooling_output for (output,) in run_requests(self._core, *requests)]
        return [np.frombuffer(each.data, each.dtype).reshape(each.shape) for each in arrays]


def assert_close(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, np.asarray(theirs), rtol=0, atol=tolerance, strict=True)
