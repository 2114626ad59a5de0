"""Lists a checkpoint's tensors, from safetensors files or from those of `torch.save`."""

from pathlib import Path

from stoker.checkpoint.tensors import (
    SINGLE_FILE,
    StoredTensor,
    is_pickle,
    module_weight_files,
    read_safetensors_header,
    shard_names,
)
from stoker.errors import CheckpointError
from stoker.weights.pickles import read_pickle_header

MODULE_TENSORS = r".+/.+"  # Matches the names of the tensors of sentence-transformers' modules.


def read_headers(directory: Path) -> dict[str, StoredTensor]:
    """Read and validate the header of every weight file, and return the tensors by name.

    The name of a sentence-transformers module's tensor begins with its folder and a slash.
    """
    names = shard_names(directory)
    if names == [SINGLE_FILE] and not (directory / SINGLE_FILE).exists():
        raise CheckpointError(
            f"{directory} has no *.safetensors file, and no pytorch_model.bin.",
            "Add the weights, or pass --load-format dummy.",
        )
    headers: dict[str, StoredTensor] = {}
    for name in names:
        headers |= _read_header(directory / name)
    for folder, name in module_weight_files(directory).items():
        tensors = _read_header(directory / name)
        headers |= {f"{folder}/{key}": tensor for key, tensor in tensors.items()}
    return headers


def _read_header(path: Path) -> dict[str, StoredTensor]:
    return read_pickle_header(path) if is_pickle(path.name) else read_safetensors_header(path)
