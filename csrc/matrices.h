// Packed matrices: filling them, looking rows up in them, and multiplying by them.
#pragma once

#include "cpu.h"
#include "matrix_kernels.h"

namespace stoker {

// How a checkpoint lays out a matrix's levels. ops/interface/quantized.py describes each.
enum class Packing : int { bytes, row_words, column_words, interleaved_words, row_pairs };

// A stored tensor of levels, for outputs [first, first + outputs).
struct Levels {
  const uint8_t* data;
  Packing packing;
  int first, outputs;
  int rows;
  size_t row_bytes;
};

// Filling uses no pool: many threads may do it at once, each for its own outputs.
void pack(const Kernels& kernels, const void* rows, Dtype type, int first, int count,
          const Matrix& into);
// False if one is no level of the matrix's type: a NaN, or a byte that four bits cannot hold.
bool pack_levels(const Levels& levels, const Matrix& into);
// Both are [count][spans]. `zeros` may be null.
void pack_scales(const float* scales, const int8_t* zeros, int first, int count,
                 const Matrix& into);
// Once all its levels are there, moves input `order[i]` of each output to place `i`.
void reorder(const int32_t* order, const Matrix& matrix);

void decode_row(const Matrix& coded, int row, float* out);
void embed(Cpu& cpu, const Matrix& table, const int32_t* ids, int lowest, Rows out);
void linear(Cpu& cpu, Rows x, const Matrix& weight, const float* bias, float* out);

}  // namespace stoker
