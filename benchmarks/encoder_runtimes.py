"""The peers of `encoders.py`: ONNX Runtime, OpenVINO and sentence-transformers, in process.

Each is given token ids, sorted by length and already padded, and its pooling is not timed.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stoker import system

Feed = dict[str, np.ndarray]  # "input_ids" and "attention_mask".
Runner = Callable[[Sequence[Feed]], list[np.ndarray]]  # Gives each feed's hidden states.

BATCH_SIZES = (1, 2, 8, 32)
THREADS = system.usable_cores()


class Setting(NamedTuple):
    """One way to run a model on a peer."""

    runtime: str
    precision: str  # "float32", "bfloat16" or "int8".
    description: str
    load: Callable[[], Runner]

    @property
    def compiles_each_shape(self) -> bool:
        """If so, it is timed on a second pass, since a long job would have seen every shape."""
        return self.runtime == "OpenVINO" or self.precision == "bfloat16"


def list_settings(model: str, directory: Path) -> Iterator[Setting]:
    """Every setting to try. `export` makes the files that they load."""
    for suffix, precision in (("", "float32"), ("-int8", "int8")):
        for graph in ("plain", "fused"):
            load = partial(load_onnx_runtime, directory / f"{graph}{suffix}.onnx")
            yield Setting("ONNX Runtime", precision, f"{graph} graph", load)
    for precision, name, floats in (
        ("float32", "openvino", "f32"),
        ("bfloat16", "openvino", "bf16"),
        ("int8", "openvino-int8", "f32"),
        ("int8", "openvino-int8", "bf16"),
    ):
        if floats == "f32" or has_bfloat16():
            for hint in ("LATENCY", "THROUGHPUT"):
                load = partial(load_openvino, directory / f"{name}.xml", floats, hint)
                yield Setting("OpenVINO", precision, f"{hint.lower()} hint, {floats}", load)
    for dtype in ("float32", "bfloat16") if has_bfloat16() else ("float32",):
        load = partial(load_sentence_transformers, model, dtype)
        yield Setting("sentence-transformers", dtype, "torch", load)


def has_bfloat16() -> bool:
    import openvino

    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def export(model: str, directory: Path, calibration: Sequence[list[int]]) -> None:
    """Convert and quantize a model with each runtime's own tools."""
    import nncf
    import onnx
    import openvino
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import AutoModel

    class HiddenStates(torch.nn.Module):
        def __init__(self, **options: Any) -> None:
            super().__init__()
            self.encoder = AutoModel.from_pretrained(model, dtype=torch.float32, **options)

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
            return self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]

    example = {name: torch.from_numpy(each) for name, each in make_feed(calibration[:2]).items()}
    eager = HiddenStates(attn_implementation="eager").eval()
    plain = directory / "plain.onnx"
    axes = {name: {0: "batch", 1: "tokens"} for name in example}
    torch.onnx.export(
        eager,
        tuple(example.values()),
        plain,
        input_names=list(example),
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
    config = eager.encoder.config
    fused = optimize_model(str(plain), "bert", config.num_attention_heads, config.hidden_size)
    fused.save_model_to_file(str(directory / "fused.onnx"))
    for graph in ("plain", "fused"):
        quantize_dynamic(
            directory / f"{graph}.onnx",
            directory / f"{graph}-int8.onnx",
            per_channel=True,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )

    converted = openvino.convert_model(HiddenStates().eval(), example_input=example)
    openvino.save_model(converted, directory / "openvino.xml", compress_to_fp16=False)
    quantized = nncf.quantize(
        converted,
        nncf.Dataset([make_feed([ids]) for ids in calibration]),
        subset_size=len(calibration),
        model_type=nncf.ModelType.TRANSFORMER,
    )
    openvino.save_model(quantized, directory / "openvino-int8.xml", compress_to_fp16=False)


def load_onnx_runtime(path: Path) -> Runner:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda feeds: [session.run(None, feed)[0] for feed in feeds]


def load_openvino(path: Path, floats: str, hint: str) -> Runner:
    import openvino

    options = {"INFERENCE_PRECISION_HINT": floats, "PERFORMANCE_HINT": hint}
    if hint == "LATENCY":
        compiled = openvino.compile_model(path, "CPU", options)
        return lambda feeds: [compiled(feed)[0] for feed in feeds]

    compiled = openvino.compile_model(path, "CPU", options | {"NUM_STREAMS": THREADS})
    queue = openvino.AsyncInferQueue(compiled)
    results: dict[int, np.ndarray] = {}
    queue.set_callback(
        lambda request, index: results.update({index: request.get_output_tensor().data.copy()})
    )

    def run(feeds: Sequence[Feed]) -> list[np.ndarray]:
        for index, feed in enumerate(feeds):
            queue.start_async(feed, index)
        queue.wait_all()
        return [results.pop(index) for index in range(len(feeds))]

    return run


def load_sentence_transformers(model: str, dtype: str) -> Runner:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(THREADS)
    transformer = SentenceTransformer(model, device="cpu", model_kwargs={"dtype": dtype}).eval()[0]

    @torch.inference_mode()
    def run_one(feed: Feed) -> np.ndarray:
        features = {name: torch.from_numpy(each) for name, each in feed.items()}
        return transformer(features)["token_embeddings"].float().numpy()

    return lambda feeds: list(map(run_one, feeds))


def make_feed(texts: Sequence[list[int]]) -> Feed:
    lengths = np.array([len(ids) for ids in texts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    input_ids = np.zeros(mask.shape, np.int64)
    input_ids[mask] = np.concatenate(texts)
    return {"input_ids": input_ids, "attention_mask": mask.astype(np.int64)}


def time_passages(
    run: Runner, setting: Setting, texts: Sequence[list[int]], batch_size: int
) -> tuple[float, np.ndarray]:
    """Passages a second, and each one's mean hidden state."""
    order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    batches = [order[first : first + batch_size] for first in range(0, len(order), batch_size)]
    feeds = [make_feed([texts[index] for index in batch]) for batch in batches]
    run(feeds if setting.compiles_each_shape else feeds[:1])  # The first is the largest.
    began = time.perf_counter()
    outputs = run(feeds)
    seconds = time.perf_counter() - began
    means = {
        index: rows[: len(texts[index])].mean(0)
        for batch, output in zip(batches, outputs, strict=True)
        for index, rows in zip(batch, output, strict=True)
    }
    return len(texts) / seconds, np.stack([means[index] for index in range(len(texts))])


def time_queries(run: Runner, texts: Sequence[list[int]]) -> list[float]:
    """The seconds that each query takes, alone."""
    seconds = []
    for ids in texts:
        feeds = [make_feed([ids])]
        began = time.perf_counter()
        run(feeds)
        seconds.append(time.perf_counter() - began)
    return seconds
