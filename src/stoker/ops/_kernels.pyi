"""The types of the C++ extension, whose bindings are csrc/module.cpp and csrc/bind_*.cpp.

A tensor is passed as its address, where 0 is null, or as a `_View`. Nothing here checks them.
"""

import enum
from collections.abc import Sequence
from typing import overload

_View = tuple[int, int, int, int]  # Address, rows, width and row stride.
_PagedBatch = tuple[int, int, int, int, int]  # The fields of PagedBatch in csrc/layers.h.
_StateBatch = tuple[int, int, int, int]  # The fields of StateBatch in csrc/layers.h.
_ProgramTensor = tuple[int, int, bool]  # Address, row stride, and whether it is int32.

PANEL: int
BLOCK_N: int
LORA_INPUTS_MULTIPLE: int
NUMERICS_VERSION: int
EMULATED: bool  # Whether AVX-512 runs on AVX2 instructions, for testing.
SEGMENT_DESCRIPTOR_BYTES: int

def libm_samples() -> bytes: ...
def supported_isas() -> list[str]: ...

class Dtype(enum.Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    fp8 = 3

class Activation(enum.Enum):
    silu = 0
    gelu = 1
    sigmoid = 2
    gelu_erf = 3
    relu = 4
    tanh = 5

class Reduction(enum.Enum):
    mean = 0
    max = 1
    weighted_mean = 2

class Packing(enum.Enum):
    bytes = 0
    row_words = 1
    column_words = 2
    interleaved_words = 3
    row_pairs = 4

class Fp4(enum.Enum):
    none = 0
    nvfp4 = 1
    mxfp4 = 2

class QuantSpec:
    group_size: int
    has_zeros: bool
    act_order: bool
    fp4: Fp4
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self,
        group_size: int,
        scale_dtype: Dtype,
        fp8: bool,
        panel_scales: bool,
        has_zeros: bool,
        act_order: bool,
        weight_only: bool,
        fp4: Fp4,
        /,
    ) -> None: ...

class PackedMatrix:
    bytes: int
    compression_slack: int
    bits: int
    outputs: int
    inputs: int
    spec: QuantSpec
    last: int
    def __init__(
        self,
        data: int,
        dtype: Dtype,
        bits: int,
        outputs: int,
        inputs: int,
        spec: QuantSpec,
        first: int,
        last: int,
        /,
    ) -> None: ...
    def segment_of(self, output: int, /) -> PackedMatrix: ...

def join_segments(address: int, segments: list[PackedMatrix], /) -> PackedMatrix: ...
def pack_qweight(
    qweight: _View, packing: Packing, first: int, outputs: int, into: PackedMatrix, /
) -> bool: ...
def pack_scales(scales: int, zeros: int, first: int, count: int, into: PackedMatrix, /) -> None: ...
def pack_fp4_scales(
    scales: int, global_scales: int, first: int, count: int, into: PackedMatrix, /
) -> None: ...
def apply_act_order(perm: int, matrix: PackedMatrix, /) -> None: ...

class MatrixStack:
    def __init__(self, matrices: Sequence[PackedMatrix], /) -> None: ...

# Heads, their size, the window, and the relative bias with its reach.
_EncoderAttention = tuple[int, int, int, int, int]
_EncoderBatch = tuple[int, int, int]  # Sequences, query_start_loc and positions.

class Encoder:
    def add_layer(
        self,
        attention: _EncoderAttention,
        qkv: tuple[PackedMatrix, int],
        output: tuple[PackedMatrix, int],
        up: tuple[PackedMatrix, int],
        down: tuple[PackedMatrix, int],
        attention_norm: tuple[int, int, float],
        mlp_norm: tuple[int, int, float],
        activation: Activation,
        is_pre_norm: bool,
        is_gated: bool,
        cos_sin: _View,
        /,
    ) -> None: ...

class RoutingConfig:
    def __init__(self, *fields_of_routing_config: float) -> None: ...

class KvCache:
    bytes: int
    def __init__(
        self,
        data: int,
        dtype: Dtype,
        block_size: int,
        heads: int,
        head_dim: int,
        has_values: bool,
        /,
    ) -> None: ...

class MlaCache:
    bytes: int
    def __init__(
        self, data: int, dtype: Dtype, block_size: int, kv_lora_rank: int, rope_dim: int, /
    ) -> None: ...

class RecurrentCache:
    bytes: int
    def __init__(self, data: int, /, *fields_of_recurrent_spec: int) -> None: ...

class ConvCache:
    bytes: int
    def __init__(self, data: int, channels: int, kernel_size: int, /) -> None: ...

class LinearAttentionCache:
    bytes: int
    def __init__(self, data: int, /, *fields_of_linear_attention_spec: int) -> None: ...

class Opcode(enum.Enum):
    LOAD = 0
    STORE = 1
    COPY = 2
    ABS = 3
    FLOOR = 4
    SQRT = 5
    EXP = 6
    LOG = 7
    TANH = 8
    SIGMOID = 9
    SOFTPLUS = 10
    ERF = 11
    SIN = 12
    COS = 13
    ADD = 14
    SUB = 15
    MUL = 16
    DIV = 17
    MAX = 18
    MIN = 19
    LESS = 20
    EQUAL = 21
    WHERE = 22
    REDUCE_SUM = 23
    REDUCE_MAX = 24
    TOPK = 25
    TAKE = 26
    LOOKUP = 27

class Operand:
    @staticmethod
    def contiguous(start: int, /) -> Operand: ...
    @staticmethod
    def broadcast(start: int, /) -> Operand: ...
    @staticmethod
    def constant(value: float, /) -> Operand: ...

class IndexArray:
    def __init__(self, indices: int, count: int, /) -> None: ...
    def operand(self) -> Operand: ...

class Instruction:
    def __init__(
        self,
        opcode: Opcode,
        out: int,
        size: int,
        operand_size: int,
        argument: int,
        count: int,
        operands: Sequence[Operand],
        /,
    ) -> None: ...

class Program:
    def __init__(self, instructions: Sequence[Instruction], num_registers: int, /) -> None: ...

class SamplingMetadata:
    def __init__(self, *fields_of_sampling_metadata: object) -> None: ...

class LogprobRequest:
    def __init__(
        self, row: int, token_id: int, num_logprobs: int, logprob_token_ids: Sequence[int], /
    ) -> None: ...

class Logprobs:
    value: float
    rank: int
    top_ids: list[int]
    top_values: list[float]

class ShmCommunicator:
    def __init__(
        self,
        memory: int,
        first_rank: int,
        size: int,
        rank_in_group: int,
        spin: bool,
        status: int,
        /,
    ) -> None: ...
    @staticmethod
    def bytes(size: int, /) -> int: ...

class LoraTables:
    def __init__(
        self, type: Dtype, inputs: int, part_offsets: list[int], num_slots: int, max_rank: int, /
    ) -> None: ...
    def set_update(
        self, slot: int, part: int, a: int, b: int, rank: int, scaling: float, /
    ) -> None: ...

class Graph: ...

class Dispatcher:
    def __init__(self, isa: str, threads: int, heartbeat_counter: int, /) -> None: ...
    def capture(self, into: Graph | None, /) -> None: ...
    def replay(self, graph: Graph, /) -> None: ...

    # Weight matrices.
    can_compress: bool
    def compress_weights(self, matrix: PackedMatrix, to: int, /) -> int: ...
    def pack_weights(
        self, rows: int, dtype: Dtype, first: int, count: int, into: PackedMatrix, /
    ) -> None: ...
    def embed(
        self, table: PackedMatrix, input_ids: int, vocab_start: int, out: _View, /
    ) -> None: ...
    def linear(self, x: _View, weight: PackedMatrix, bias: int, out: int, /) -> None: ...

    # LoRA.
    def add_lora(self, tables: LoraTables, slots: int, x: _View, out: _View, /) -> None: ...
    def add_lora_embeddings(
        self, tables: LoraTables, slots: int, input_ids: int, vocab_start: int, out: _View, /
    ) -> None: ...
    def copy_slot_rows(self, slots: int, slot: int, source: _View, out: _View, /) -> None: ...

    # Row-wise operations.
    def rms_norm(self, x: _View, weight: int, width: int, eps: float, out: _View, /) -> None: ...
    def layer_norm(self, x: _View, weight: int, bias: int, eps: float, out: _View, /) -> None: ...
    def activate(
        self, activation: Activation, x: _View, multiplier: _View, out: _View, /
    ) -> None: ...
    def add(self, a: _View, b: _View, out: _View, /) -> None: ...
    def scale(self, x: _View, factor: float, out: _View, /) -> None: ...
    def index_select(self, x: _View, indices: int, out: _View, /) -> None: ...
    def permute_columns(self, x: _View, perm: int, out: _View, /) -> None: ...
    def cos_sin(self, positions: int, inv_freq: int, scale: float, out: _View, /) -> None: ...
    def apply_rope(
        self, x: _View, head_dim: int, rope_offset: int, cos_sin: _View, interleaved: bool, /
    ) -> None: ...
    def encoder_attention(
        self,
        q: _View,
        k: _View,
        v: _View,
        spec: _EncoderAttention,
        batch: _EncoderBatch,
        out: _View,
        /,
    ) -> None: ...
    def encoder_forward(
        self, encoder: Encoder, batch: _EncoderBatch, x: _View, qkv: _View, attended: _View, /
    ) -> None: ...
    def reduce_rows(
        self, reduction: Reduction, x: _View, starts: int, stops: int, out: _View, /
    ) -> None: ...
    def run_program(
        self,
        program: Program,
        inputs: Sequence[_ProgramTensor],
        outputs: Sequence[_ProgramTensor],
        rows: int,
        /,
    ) -> None: ...

    # Operations over a cache.
    def write_kv(self, k: _View, v: _View, cache: KvCache, batch: _PagedBatch, /) -> None: ...
    def attention(
        self,
        q: _View,
        k: _View,
        v: _View,
        cache: KvCache,
        batch: _PagedBatch,
        last_visible: int,
        window: int,
        is_chunked: bool,
        scale: float,
        softcap: float,
        sinks: int,
        out: int,
        /,
    ) -> None: ...
    def indexer_topk(
        self,
        q: _View,
        k: _View,
        weights: _View,
        cache: KvCache,
        batch: _PagedBatch,
        out: int,
        top_k: int,
        /,
    ) -> None: ...
    def mla_attention(
        self,
        q_absorbed: _View,
        queries: _View,
        kv_c: _View,
        k_pe: _View,
        topk_indices: int,
        top_k: int,
        cache: MlaCache,
        batch: _PagedBatch,
        scale: float,
        out: _View,
        /,
    ) -> None: ...
    def gated_delta_rule(
        self,
        mixed_qkv: _View,
        gates: _View,
        conv_weight: int,
        decay: int,
        dt_bias: int,
        cache: RecurrentCache,
        batch: _StateBatch,
        out: _View,
        /,
    ) -> None: ...
    def causal_conv1d(
        self, x: _View, weight: int, cache: ConvCache, batch: _StateBatch, out: _View, /
    ) -> None: ...
    def linear_attention(
        self,
        q: _View,
        k: _View,
        v: _View,
        decay: _View,
        beta: _View,
        cache: LinearAttentionCache,
        batch: _StateBatch,
        out: _View,
        /,
    ) -> None: ...

    # Mixture of experts.
    def select_experts(
        self,
        logits: _View,
        bias: int,
        routing: RoutingConfig,
        topk_ids: int,
        topk_weights: _View,
        /,
    ) -> None: ...
    def fused_moe(
        self,
        x: _View,
        topk_ids: int,
        topk_weights: _View,
        gate_up: MatrixStack,
        down: MatrixStack,
        first_expert: int,
        out: _View,
        /,
    ) -> None: ...
    def grouped_linear(
        self,
        x: _View,
        topk_ids: int,
        top_k: int,
        experts: MatrixStack,
        first_expert: int,
        out: _View,
        /,
    ) -> None: ...
    def bmm(self, x: _View, heads: MatrixStack, out: _View, /) -> None: ...

    # Sampling.
    def sample(
        self, logits: _View, metadata: Sequence[SamplingMetadata], keep_processed: bool, /
    ) -> list[int]: ...
    def compute_logprobs(
        self, logits: _View, requests: Sequence[LogprobRequest], normalize: bool, /
    ) -> list[Logprobs]: ...

    # Collectives.
    def all_reduce(
        self, comm: ShmCommunicator, collective_index: int, x: int, count: int, out: int, /
    ) -> None: ...
    def all_gather(
        self, comm: ShmCommunicator, collective_index: int, x: _View, out: _View, /
    ) -> None: ...
