// The packed weight formats, and the table of matmul kernels.
//
// Names follow GEMM: out[M, N] = A[M, K] * B[K, N], where A holds the activations and B the
// weights. N is cut into N blocks of kBlockN outputs, and each of those into panels of kPanel.
#pragma once

#include "kernels.h"

namespace stoker {

constexpr int kBlockM = 96;  // The most rows of A in one task.
// A matmul of few rows is bound by memory, and a task then reads up to this many N blocks side by
// side, since on most processors one stream leaves too few cache lines in flight.
constexpr int kMaxStreams = 4;
constexpr int kStreamRows = 2;  // The most rows for which it does so.
// Activations that share a scale in integer matmuls. With one scale for each row, outliers cost 4%
// of perplexity.
constexpr int kQuantBlock = 32;

// The formats whose weights are E2M1 numbers. NVFP4 has an e4m3 scale for 16 inputs, and a global
// scale. MXFP4 has an E8M0 scale for 32.
enum class Fp4 : int { none, nvfp4, mxfp4 };

// The format of a pre-quantized matrix (GPTQ, AWQ, FP8, FP4 and the like), in which
// a weight is scale * (q - zero).
struct QuantSpec {
  // Inputs that share a scale: a multiple of kQuantBlock, or 0 if the matrix is not pre-quantized.
  int group_size = 0;
  Dtype scale_dtype = Dtype::f32;
  bool fp8 = false;
  bool panel_scales = false;  // A panel's outputs share one float scale.
  bool has_zeros = false;     // If not, every zero point is 0.
  bool act_order = false;     // Inputs are permuted so that each group is contiguous.
  bool weight_only = false;   // Activations stay float32. Always so for FP8.
  Fp4 fp4 = Fp4::none;        // If set, `group_size` is kQuantBlock and `scale_dtype` is unused.
};

// A weight matrix, stored as a sequence of N blocks. An N block has one of four layouts.
//
// Float weights: [inputs / interleave][kBlockN][interleave], where interleave is
// k_interleave(type). In bfloat16, zeros pad the inputs to whole quant blocks.
//
// Compressed bfloat16, in about 12 bits: see simd/bf16_compression.h.
//
// Quantized while loading: kBlockN float scales, then quant blocks of kQuantBlock inputs. An int8
// block is [8][kBlockN][4] bytes u, and a weight is scale * (u - 128). An int4 block is
// [4][kBlockN][4] bytes, whose low nibbles are four inputs and whose high nibbles the next four,
// then kBlockN uint8 steps and kBlockN int8 offsets; a weight is scale * (step * (u - 8) +
// offset * offset_unit). An int5 block has one more [kBlockN][4] bytes before its steps, whose bit
// i is the fifth bit of the i-th four inputs, and subtracts 16.
//
// Pre-quantized: a sequence of quantization groups, of which the last may be short. Each has a
// header (scales, then any int8 zero points) and then quant blocks. Integer blocks are as above,
// without steps and offsets, and an FP8 block is [16][kBlockN][2]. With act_order, an int32
// permutation (the input at each position) follows the last N block.
//
// FP4 is pre-quantized with a header for each quant block, whose nibbles are E2M1 codes. The header
// is [kBlockN][fp4_groups] one-byte scales. An NVFP4 N block starts with kBlockN float global
// scales.
//
// A fused projection whose parts differ in format is a list of segments. Each segment is a matrix
// that holds the N blocks of its own outputs, and reads its own part of a prepared row of A.
struct PackedMatrix {
  char* data;
  Dtype type;
  int bits;  // 8, 5, 4, or 0 for floats of that type.
  int outputs, inputs;
  QuantSpec spec = {};
  int first = 0, last = outputs;  // The range of outputs that this segment holds.
  int segments = 0;               // If not 0, `data` points to this many segments.
  // If set, the matrix is compressed bfloat16, and this is each N block's offset from `data`.
  const size_t* n_block_offsets = nullptr;
};

namespace {
constexpr int qweight_bytes(int bits) { return kBlockN * kQuantBlock * bits / 8; }
constexpr int block_bytes(int bits) { return qweight_bytes(bits) + (bits < 8 ? 2 * kBlockN : 0); }
// The unit of a quant block's offset, in channel scales.
constexpr float offset_unit(int bits) { return bits == 4 ? 4 : 8; }
constexpr int fp4_groups(Fp4 format) { return format == Fp4::nvfp4 ? 2 : 1; }  // In a quant block.
constexpr int global_scale_bytes(Fp4 format) { return format == Fp4::nvfp4 ? 4 * kBlockN : 0; }
// The size of a group's scales, which is always whole cache lines.
constexpr int scale_bytes(const QuantSpec& spec) {
  if (spec.fp4 != Fp4::none) return kBlockN * fp4_groups(spec.fp4);
  return spec.panel_scales ? 64 : kBlockN * bytes_of(spec.scale_dtype);
}
constexpr int header_bytes_of(const QuantSpec& spec) {
  return scale_bytes(spec) + (spec.has_zeros ? kBlockN : 0);
}

constexpr size_t n_block_bytes(const PackedMatrix& m) {
  const size_t blocks = ceil_div(m.inputs, kQuantBlock);
  if (!m.bits && m.type == Dtype::bf16) return blocks * qweight_bytes(16);
  if (!m.bits) return size_t(kBlockN) * m.inputs * bytes_of(m.type);
  if (!m.spec.group_size) return 4 * kBlockN + blocks * block_bytes(m.bits);
  const size_t num_groups = ceil_div(m.inputs, m.spec.group_size);
  return global_scale_bytes(m.spec.fp4) + num_groups * header_bytes_of(m.spec) +
         blocks * qweight_bytes(m.bits);
}
// What compression may add to an N block: a table of 16 bytes, and a bit for each pair of inputs.
constexpr int compressed_header_bytes(const PackedMatrix& m) {
  return round_up(16 + 2 * ceil_div(m.inputs, kQuantBlock), 64);
}
constexpr char* n_block_at(const PackedMatrix& m, int n_block) {
  if (m.n_block_offsets) return m.data + m.n_block_offsets[n_block];
  return m.data + (n_block - m.first / kBlockN) * n_block_bytes(m);
}

// Byte offsets, within a pre-quantized N block, of a group's header and of a quant block's weights.
constexpr size_t header_offset(const PackedMatrix& m, size_t group) {
  return global_scale_bytes(m.spec.fp4) +
         group * (header_bytes_of(m.spec) +
                  size_t(m.spec.group_size / kQuantBlock) * qweight_bytes(m.bits));
}
constexpr size_t qweight_offset(const PackedMatrix& m, size_t block) {
  return global_scale_bytes(m.spec.fp4) +
         (block * kQuantBlock / m.spec.group_size + 1) * header_bytes_of(m.spec) +
         block * qweight_bytes(m.bits);
}
inline int32_t* perm_of(const PackedMatrix& m) {
  return reinterpret_cast<int32_t*>(n_block_at(m, ceil_div(m.last, kBlockN)));
}

inline const PackedMatrix* segments_of(const PackedMatrix& m) {
  return reinterpret_cast<const PackedMatrix*>(m.data);
}
// The segment that holds this output, or the matrix itself if it has no segments.
inline const PackedMatrix& segment_of(const PackedMatrix& m, int output) {
  const PackedMatrix* segment = m.segments ? segments_of(m) : &m;
  while (segment->last <= output) ++segment;
  return *segment;
}
}  // namespace

struct MatmulArgs {
  const float* x;  // A: the activations, or what `prepare_a` made of them.
  size_t x_stride;
  PackedMatrix weight;
  const float* bias;  // May be null.
  BlockedView out;
  bool reads_in_order;  // See isa.h.
};

struct MatmulKernels {
  // Quantizes some outputs of one panel, given as [blocks * kQuantBlock][kPanel] floats.
  // Needs 2 * kPanel floats of scratch for each quant block.
  void (*quantize)(const float* columns, int first, int count, const PackedMatrix&, float* scratch);
  // Compresses a bfloat16 N block, and returns its size. Null where decompressing would be slow.
  size_t (*compress)(const PackedMatrix&, int n_block, char* out);
  // Decompresses the weights of one output.
  void (*read_compressed_row)(const PackedMatrix&, int row, float* out);
  // The size in 32-bit words of a prepared row of A, or 0 if this matrix reads plain floats.
  int (*a_words)(const PackedMatrix&);
  // Converts one row of activations to the form that this matrix reads.
  void (*prepare_a)(const PackedMatrix&, const float* x, float* row);
  // Multiplies at most kBlockM rows by every `n_stride`-th N block from `n_block` on, of which
  // there are at most kMaxStreams. The task for `n_block + 1` thus continues each stream.
  void (*matmul)(const MatmulArgs&, int first_row, int rows, int n_block, int n_stride);
};

}  // namespace stoker
