// How matrices are stored, and the vector kernels over them.
#pragma once

#include "kernels.h"

namespace stoker {

constexpr int kMatmulRows = 96;
constexpr int kTallRows = 12;
constexpr int kStitch = 8;  // Inputs of a row that stay together when rows are woven.
// Inputs that share a scale in integer products. With one scale a row, outliers cost 4% of
// perplexity.
constexpr int kBlock = 32;
constexpr int kLeftBlockWords = 20;
constexpr float kOffsetUnit = 4;

// How the levels of a checkpoint that came quantized become weights: scale * (level - zero).
struct Coding {
  int span = 0;  // Inputs that share a scale, in whole blocks. 0: the matrix is not coded.
  Dtype scales = Dtype::f32;
  bool fp8 = false;
  bool shared = false;   // A panel's outputs share one float scale.
  bool zeros = false;    // Or they are all 0.
  bool ordered = false;  // The inputs are rearranged, so that those of a span lie together.
  bool exact = false;    // Products take float inputs. Always so in FP8.
};

// A run of groups of kGroup outputs. In floats, a group is [inputs / pack][kGroup][pack].
//
// Rounded to integers as it loads, it is kGroup float scales and then blocks of kBlock inputs. A
// block of int8 is [8][kGroup][4] bytes u, and a weight is scale * (u - 128). A block of int4 is
// [4][kGroup][4] bytes, whose low nibbles are four inputs and whose high nibbles the next four,
// then kGroup int8 steps and kGroup int8 offsets; a weight is scale * ((step + 128) * (u - 8) +
// offset * kOffsetUnit).
//
// Coded, it is a run of spans: scales, then any int8 zeros, then blocks. The last span may be
// short. Integer blocks are as above, with neither steps nor offsets, and one of FP8 is
// [16][kGroup][2]. If it is ordered, the int32 input of each place follows the last group.
//
// Projections of differing formats are joined as pieces. Each piece holds the groups that its
// outputs fall in, and has its own part of a left row.
struct Matrix {
  char* data;
  Dtype type;
  int bits;  // 8, 4, or 0 for floats of that type.
  int outputs, inputs;
  Coding coding = {};
  int first = 0, last = outputs;  // The outputs that it holds.
  int pieces = 0;                 // If any, `data` is that many matrices.
};

namespace {
constexpr int level_bytes(int bits) { return kGroup * kBlock * bits / 8; }
constexpr int block_bytes(int bits) { return level_bytes(bits) + (bits == 4 ? 2 * kGroup : 0); }
// Always whole cache lines.
constexpr int scale_bytes(const Coding& c) { return c.shared ? 64 : kGroup * bytes_of(c.scales); }
constexpr int head_bytes(const Coding& c) { return scale_bytes(c) + (c.zeros ? kGroup : 0); }

constexpr size_t group_bytes(const Matrix& m) {
  if (!m.bits) return size_t(kGroup) * m.inputs * bytes_of(m.type);
  const size_t blocks = ceil_div(m.inputs, kBlock);
  if (!m.coding.span) return 4 * kGroup + blocks * block_bytes(m.bits);
  const size_t spans = ceil_div(m.inputs, m.coding.span);
  return spans * head_bytes(m.coding) + blocks * level_bytes(m.bits);
}
constexpr char* group_at(const Matrix& m, int group) {
  return m.data + (group - m.first / kGroup) * group_bytes(m);
}

// Where a span's head and a block's levels lie within a coded group.
constexpr size_t head_offset(const Matrix& m, size_t span) {
  return span * (head_bytes(m.coding) + size_t(m.coding.span / kBlock) * level_bytes(m.bits));
}
constexpr size_t levels_offset(const Matrix& m, size_t block) {
  return (block * kBlock / m.coding.span + 1) * head_bytes(m.coding) + block * level_bytes(m.bits);
}
inline int32_t* order_of(const Matrix& m) {
  return reinterpret_cast<int32_t*>(group_at(m, ceil_div(m.last, kGroup)));
}

inline const Matrix* pieces_of(const Matrix& m) { return reinterpret_cast<const Matrix*>(m.data); }
inline const Matrix& holder_of(const Matrix& m, int output) {
  const Matrix* piece = m.pieces ? pieces_of(m) : &m;
  while (piece->last <= output) ++piece;
  return *piece;
}

// Whether a row that `prepare_left` made for one of them serves the other too.
constexpr bool same_left(const Matrix& a, const Matrix& b) {
  if (a.pieces || b.pieces || a.coding.ordered || b.coding.ordered) return a.data == b.data;
  return a.type == b.type && a.bits == b.bits && a.inputs == b.inputs &&
         a.coding.exact == b.coding.exact;
}
}  // namespace

struct Matmul {
  const float* x;  // Or what `prepare_left` made of it.
  size_t x_stride;
  Matrix weight;
  const float* bias;  // May be null.
  float* out;
};

// Tiles of over half of kTallRows, and at most kMatmulRows in all, times some groups.
struct TallTask {
  const int* starts;  // Each tile's first row, and then the last one's end.
  int tiles, group, groups;
};

struct MatrixKernels {
  // Fills rows of one panel from [blocks * kBlock][kPanel] floats. Needs 2 * kPanel floats of
  // scratch for each block.
  void (*quantize)(const float* columns, int first, int count, const Matrix&, float* scratch);
  // The size of a left row in the form that this matrix's products take, or 0 if that is floats.
  int (*left_words)(const Matrix&);
  void (*prepare_left)(const Matrix&, const float* x, float* row);
  void (*matmul)(const Matmul&, int first_row, int rows, int group);
  // One tile's rows as [inputs / kStitch][rows][kStitch].
  void (*weave)(const float* x, size_t stride, int rows, int inputs, float* out);
  // For woven rows and bfloat16 weights, with the bits of `matmul`. Null where it would be no
  // faster. Needs kMatmulRows * kGroup floats of scratch for each group.
  void (*matmul_tall)(const Matmul&, const TallTask&, float* scratch);
};

}  // namespace stoker
