// Operations on packed weight matrices: loading, embedding lookup and matmul.
#pragma once

#include "cpu_context.h"
#include "matmul_kernels.h"

namespace stoker {

// How a checkpoint packs its qweight tensor. ops/interface/quantization.py describes each.
enum class Packing : int { bytes, row_words, column_words, interleaved_words, row_pairs };

// A checkpoint's qweight tensor, for outputs [first, first + outputs).
struct StoredQweight {
  const uint8_t* data;
  Packing packing;
  int first, outputs;
  int rows;
  size_t row_bytes;
};

// The loading functions do not use the thread pool: many threads may call them at once, each for
// its own outputs.
//
// Packs float rows, and quantizes them if `into` is an integer matrix.
void pack_weights(const Kernels& kernels, const void* rows, Dtype type, int first, int count,
                  const PackedMatrix& into);
// Returns false if a value is invalid for the matrix's type: an FP8 NaN, or a byte that does not
// fit in four bits.
bool pack_qweight(const StoredQweight& qweight, const PackedMatrix& into);
// `scales` and `zeros` are [count][groups]. `zeros` may be null.
void pack_scales(const float* scales, const int8_t* zeros, int first, int count,
                 const PackedMatrix& into);
// `scales` is [count][groups], and exact in one byte. Only NVFP4 reads `global_scales`.
void pack_fp4_scales(const float* scales, const float* global_scales, int first, int count,
                     const PackedMatrix& into);
// Moves input `perm[i]` of each output to position `i`. Call it after the whole qweight is packed.
void apply_act_order(const int32_t* perm, const PackedMatrix& matrix);

// Compresses a bfloat16 matrix that is fully loaded, moves it down to `to`, and returns its new
// end. `to` must be at least `compression_slack` below it, which is the most by which it can grow.
char* compress_weights(CpuContext& ctx, PackedMatrix& matrix, char* to);
size_t compression_slack(const PackedMatrix& matrix);

// Dequantizes one row of a pre-quantized matrix.
void dequantize_groupwise_row(const PackedMatrix& matrix, int row, float* out);
void dequantize_fp4_row(const PackedMatrix& matrix, int row, float* out);
// Looks up embeddings. An id that this shard of the vocabulary does not hold gives zeros.
void embed(CpuContext& ctx, const PackedMatrix& table, const int32_t* input_ids, int vocab_start,
           MatrixView out);
// Into how many tasks to divide the N blocks of a matmul of this many rows, when it is one of
// `num_matmuls` that run together.
int count_n_tasks(const CpuContext& ctx, const PackedMatrix& weight, int rows, int num_matmuls);
// The stride of the rows that `prepare_a` writes for this matrix, or 0 if it reads plain floats.
size_t prepared_stride(const CpuContext& ctx, const PackedMatrix& weight);

// Divides rows into a multiple of `multiple` blocks, each of at most kBlockM rows. All but the last
// are whole tiles, and they differ by at most one tile.
struct RowSplit {
  RowSplit(int total_rows, int multiple)
      : total_rows(total_rows), blocks(round_up(ceil_div(total_rows, kBlockM), multiple)) {}

  int first(int block) const {
    const int64_t tiles = ceil_div(total_rows, kMaxTileRows);
    return std::min(total_rows, int(tiles * block / blocks) * kMaxTileRows);
  }
  int rows(int block) const { return first(block + 1) - first(block); }

  const int total_rows, blocks;
};

void linear(CpuContext& ctx, MatrixView x, const PackedMatrix& weight, const float* bias,
            float* out);

}  // namespace stoker
