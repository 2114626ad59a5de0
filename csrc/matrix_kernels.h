// How matrices are stored, and the vector kernels over them.
#pragma once

#include "kernels.h"

namespace stoker {

constexpr int kMatmulRows = 96;
// Inputs that share a scale in integer products. With one scale a row, outliers cost 4% of
// perplexity.
constexpr int kBlock = 32;
constexpr int kLeftBlockWords = 20;
constexpr float kOffsetUnit = 4;

// A run of groups of kGroup outputs. In floats, a group is [inputs / pack][kGroup][pack].
//
// In integers it is kGroup float scales and then blocks of kBlock inputs. A block of int8 is
// [8][kGroup][4] bytes u, and a weight is scale * (u - 128). A block of int4 is [4][kGroup][4]
// bytes, whose low nibbles are four inputs and whose high nibbles the next four, then kGroup int8
// steps and kGroup int8 offsets; a weight is scale * ((step + 128) * (u - 8) + offset *
// kOffsetUnit).
struct Matrix {
  char* data;
  Dtype type;
  int bits;  // 8, 4, or 0 for floats of that type.
  int outputs, inputs;
};

namespace {
constexpr int block_bytes(int bits) { return kGroup * (bits == 8 ? kBlock : kBlock / 2 + 2); }
constexpr size_t group_bytes(const Matrix& m) {
  if (!m.bits) return size_t(kGroup) * m.inputs * bytes_of(m.type);
  return 4 * kGroup + size_t(ceil_div(m.inputs, kBlock)) * block_bytes(m.bits);
}
// Whether a row that `prepare_left` made for one of them serves the other too.
constexpr bool same_left(const Matrix& a, const Matrix& b) {
  return a.type == b.type && a.bits == b.bits && a.inputs == b.inputs;
}
}  // namespace

struct Matmul {
  const float* x;  // Or what `prepare_left` made of it.
  size_t x_stride;
  Matrix weight;
  const float* bias;  // May be null.
  float* out;
};

struct MatrixKernels {
  // Fills rows of one panel from [blocks * kBlock][kPanel] floats. Needs 2 * kPanel floats of
  // scratch for each block.
  void (*quantize)(const float* columns, int first, int count, const Matrix&, float* scratch);
  // The size of a left row in the form that this matrix's products take, or 0 if that is floats.
  int (*left_words)(const Matrix&);
  void (*prepare_left)(const Matrix&, const float* x, float* row);
  void (*matmul)(const Matmul&, int first_row, int rows, int group);
};

}  // namespace stoker
