"""A vision tower and projector that run as transformers' own modules, on Stoker's weights.

Linear layers use the back end's packed matmul. All else is torch in float32, with one thread for
each operation or attention head, so no result depends on the number of threads.
"""

import threading
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from inspect import signature
from itertools import pairwise, product
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from stoker.ipc.engine_messages import MultiModalItem
from stoker.ipc.palette import unpack_arrays
from stoker.models.encoders import EncoderError
from stoker.models.interfaces import MultiModalEncoder
from stoker.models.transformers.hf_model import build_on_meta
from stoker.ops.interface import MatrixHandle, Ops
from stoker.weights.spec import ModelSpec, ParamScope, Weight

_MATMUL_ROWS = 1024  # At a time, since the back end keeps a buffer of every size that it has used.
# Attention takes at least this many queries at a time, since torch makes floats of a mask's rows.
# From this size on, its blocks are those of the whole sequence, and so are the bits.
ATTENTION_ROWS = 768

# Work for the worker's own thread, in pieces between which steps may run.
_Job = Iterator[None]


def image_features(hf_model: Any, inputs: dict[str, Tensor]) -> Any:
    """Call `get_image_features` with those of a processor's outputs that it names."""
    owner = hf_model if hasattr(hf_model, "get_image_features") else hf_model.base_model
    # An outer method may pass its keywords on to an inner one, which names them.
    methods = [getattr(each, "get_image_features", None) for each in (owner, hf_model.base_model)]
    names = {name for method in methods if method for name in signature(method).parameters}
    return owner.get_image_features(**{name: inputs[name] for name in names & inputs.keys()})


def as_embeddings(features: Any) -> Tensor:
    """The result of `image_features`, as [tokens, hidden size]."""
    pooled = getattr(features, "pooler_output", features)
    parts = [pooled] if isinstance(pooled, Tensor) else pooled
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])


def use_sdpa_in_towers(hf_model: PreTrainedModel) -> None:
    """Where a tower supports it, replace eager attention, whose memory is quadratic in patches."""
    others = (hf_model.config, hf_model.config.get_text_config())
    for module in hf_model.modules():
        if isinstance(module, PreTrainedModel) and all(module.config is not c for c in others):
            with suppress(ValueError):
                module.set_attn_implementation("sdpa")


class HfTower(MultiModalEncoder):
    """Encodes one image at a time with a model's `get_image_features`.

    It declares the weights under the names in `roots`. Its sizes are for the caller to set.
    """

    max_item_tokens = 0
    bidirectional = False
    activation_bytes = 0

    def __init__(self, config: PreTrainedConfig, roots: Collection[str], spec: ModelSpec) -> None:
        self._hf_model = hf_model = build_on_meta(config)
        use_sdpa_in_towers(hf_model)
        self._ops = spec.ops
        self._hidden_size = hf_model.get_input_embeddings().get_parameter("weight").shape[1]
        self.matrices: dict[str, Weight] = {}
        self.tensors: dict[str, Weight] = {}
        scope = ParamScope(spec)
        prefixes = tuple(f"{root}." for root in roots)
        state = hf_model.state_dict(keep_vars=True)
        declared: dict[Tensor, tuple[dict[str, Weight], Weight]] = {}  # Tied ones only once.
        for name, tensor in state.items():
            if not (f"{name}.".startswith(prefixes) and tensor.is_floating_point()):
                continue
            if tensor in declared:
                pass
            elif _is_packable(hf_model, name, tensor):
                rows, columns = tensor.shape
                matrix = scope.declare_matrix({name: rows}, columns, skip_quantization=True)
                declared[tensor] = self.matrices, matrix
            else:
                declared[tensor] = self.tensors, scope.declare_tensor(name, tuple(tensor.shape))
            weights, weight = declared[tensor]
            weights[name] = weight
        for name, buffer in hf_model.named_buffers():
            if name.startswith(prefixes) and name not in state and buffer.is_floating_point():
                spec.computed_tables[name] = buffer
        spec.uses_torch_kernels = True

    def encode(self, item: MultiModalItem) -> Generator[None, None, Tensor]:
        """Encode an image, and yield within each linear layer and attention.

        transformers' code cannot yield, so it runs on a thread of its own. That thread hands those
        operations to this one and waits, so it never runs beside a step.
        """
        upload = self._ops.device.upload
        arrays = unpack_arrays(item.arrays)
        inputs = {name: upload(torch.from_numpy(array)) for name, array in arrays.items()}
        del arrays
        mode = _HandOver(self._ops, self._packed_matrices)
        threading.Thread(target=self._run, args=(mode, inputs), name="tower", daemon=True).start()
        try:
            while isinstance(message := mode.jobs.get(), Iterator):
                yield from message
                mode.may_continue.put(True)
        finally:
            mode.may_continue.put(False)
        if isinstance(message, Exception):
            raise EncoderError(f"{type(message).__name__}: {message}") from message
        expected = (item.num_embeds, self._hidden_size)
        if message.shape != expected:
            raise EncoderError(f"its embeddings are {tuple(message.shape)}, and not {expected}")
        return message

    def _run(self, mode: "_HandOver", inputs: dict[str, Tensor]) -> None:
        torch.init_num_threads()  # A new thread does not have the process's setting.
        try:
            with torch.no_grad(), mode:
                embeddings = as_embeddings(image_features(self._hf_model, inputs)).float()
        except Exception as error:
            mode.jobs.put(error)
        else:
            mode.jobs.put(embeddings)

    @cached_property
    def _packed_matrices(self) -> dict[int, MatrixHandle]:
        """Give the modules their loaded weights. Returns the packed ones, by their stand-ins' ids.

        A stand-in has the right shape, dtype and device, and takes no memory. It is NaN, so that a
        use of its values cannot pass the check of the small copy.
        """
        device = self._ops.device.torch_device
        nan = torch.full((), torch.nan, device=device)
        values = {
            name: self.tensors[name].value if name in self.tensors else nan.expand(tensor.shape)
            for name, tensor in self._hf_model.state_dict().items()
            if tensor.is_floating_point()
        }
        self._hf_model.load_state_dict(values, strict=False, assign=True)
        self._hf_model.to(device)
        parameter = self._hf_model.get_parameter
        return {id(parameter(name)): weight.value for name, weight in self.matrices.items()}


def _is_packable(hf_model: nn.Module, name: str, tensor: Tensor) -> bool:
    """Whether the tensor is the matrix of a linear layer. A matmul needs an even input size."""
    module = hf_model.get_submodule(name.rpartition(".")[0])
    return type(module) is nn.Linear and tensor.ndim == 2 and tensor.shape[1] % 2 == 0


class _HandOver(TorchFunctionMode):
    """Turns the tower's long operations into jobs, and waits until the worker has done each."""

    def __init__(self, ops: Ops, matrices: dict[int, MatrixHandle]) -> None:
        super().__init__()
        self.jobs: SimpleQueue[_Job | Tensor | Exception] = SimpleQueue()  # Last, the outcome.
        self.may_continue: SimpleQueue[bool] = SimpleQueue()
        self._ops = ops
        self._matrices = matrices

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            return self._linear(*args, **kwargs)
        if func is functional.scaled_dot_product_attention and self._ops.device.is_host:
            return self._attention(*args, **kwargs)
        if func is functional.conv2d:  # A convolutional tower has neither of the others.
            self._wait_for(iter([None]))
        return func(*args, **kwargs)

    def _wait_for(self, job: _Job) -> None:
        self.jobs.put(job)
        if not self.may_continue.get():
            raise EncoderError("cancelled")

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        matrix = self._matrices.get(id(weight))
        if matrix is None:
            return functional.linear(input, weight, bias)
        if input.shape[-1] != weight.shape[1]:  # On the worker's thread, this would end the worker.
            raise ValueError(f"a layer takes {weight.shape[1]} features, not {input.shape[-1]}")
        x = input.reshape(-1, input.shape[-1]).float().contiguous()
        out = x.new_empty(len(x), len(weight))
        bias = None if bias is None else bias.detach()

        def multiply() -> _Job:
            for start in range(0, len(x), _MATMUL_ROWS):
                rows = slice(start, start + _MATMUL_ROWS)
                out[rows] = self._ops.linear(x[rows], matrix, bias)
                yield

        self._wait_for(multiply())
        return out.view(*input.shape[:-1], len(weight))

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *args: Any,
        **options: Any,
    ) -> Tensor:
        """Compute each head and chunk of queries by itself, one for each thread at a time."""
        if query.ndim != 4 or len(key) != len(query):
            attend = functional.scaled_dot_product_attention
            return attend(query, key, value, attn_mask, *args, **options)
        num_seqs, num_heads, num_queries, _ = query.shape
        out = query.new_empty(num_seqs, num_queries, num_heads, value.shape[-1]).transpose(1, 2)
        if attn_mask is not None:
            attn_mask = attn_mask.expand(num_seqs, num_heads, num_queries, key.shape[2])

        def attend_head(place: tuple[int, int, tuple[int, int]]) -> None:
            seq, head, rows = place
            q = (seq, head, None, None, slice(*rows))
            kv = (seq, head * key.shape[1] // num_heads, None, None)
            mask = None if attn_mask is None else attn_mask[q]
            with torch.no_grad():
                out[q] = functional.scaled_dot_product_attention(
                    query[q], key[kv], value[kv], mask, *args, **options
                )

        is_causal = options.get("is_causal") or any(args[1:2])
        starts = range(ATTENTION_ROWS, num_queries - ATTENTION_ROWS + 1, ATTENTION_ROWS)
        chunks = pairwise([0, *(() if is_causal else starts), num_queries])
        places = list(product(range(num_seqs), range(num_heads), chunks))
        num_threads = self._ops.num_threads
        with ThreadPoolExecutor(num_threads, "tower", torch.init_num_threads) as pool:
            for start in range(0, len(places), num_threads):
                list(pool.map(attend_head, places[start : start + num_threads]))
                self._wait_for(iter([None]))
        return out
