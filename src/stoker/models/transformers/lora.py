"""Finds the modules of a traced model on which a LoRA adapter would do what it does in PEFT."""

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from stoker.models.transformers import graph as nodes
from stoker.models.transformers.graph import Node


def find_unadaptable_modules(hf_model: PreTrainedModel, live: list[Node]) -> set[str]:
    """The modules that multiply by a matrix, and whose kernels cannot stand for PEFT's wrapper.

    PEFT wraps a module's call. So the module must be a plain linear layer or the input embeddings,
    and every call of it must be one matmul or lookup, with a row for each token.
    """
    modules = dict(hf_model.named_modules(remove_duplicate=False))
    unadaptable = set()
    for node in live:
        module = modules.get(node.module)
        if isinstance(node, nodes.Embedding) and module is not hf_model.get_input_embeddings():
            unadaptable.add(node.module)
        if isinstance(node, nodes.Linear):
            is_plain = (
                type(module).forward in (nn.Linear.forward, Conv1D.forward) if module else False
            )
            if node.rows_per_token > 1 or not is_plain:
                unadaptable.add(node.module)
    return unadaptable
