"""Lists a checkpoint's tensors, from safetensors files or from those of `torch.save`."""

from pathlib import Path

from stoker.checkpoint.tensors import (
    SINGLE_FILE,
    StoredTensor,
    is_pickle,
    read_safetensors_header,
    shard_names,
)
from stoker.errors import CheckpointError
from stoker.weights.pickles import read_pickle_header


def read_headers(directory: Path) -> dict[str, StoredTensor]:
    """Read and validate the header of every weight file, and return the tensors by name."""
    names = shard_names(directory)
    if names == [SINGLE_FILE] and not (directory / SINGLE_FILE).exists():
        raise CheckpointError(
            f"{directory} has no *.safetensors file, and no pytorch_model.bin.",
            "Add the weights, or pass --load-format dummy.",
        )
    headers: dict[str, StoredTensor] = {}
    for name in names:
        read_header = read_pickle_header if is_pickle(name) else read_safetensors_header
        headers |= read_header(directory / name)
    return headers
