// The 12-row kernel: matmul of many rows with bfloat16 weights, in tiles of twice the usual height.
//
// A weight is converted to float32 once for each tile, on the ports that also multiply, so a taller
// tile wastes less. There are not enough registers for twelve row pointers, so A is first packed
// into one stream.
#pragma once

#include "policies.h"
#include "slices.h"

namespace stoker {
namespace {

using PairWeights = FloatWeights<Dtype::bf16>;
constexpr bool kUse12RowKernel = kLanes == 16 && !kRoundsToBf16;
constexpr int k12RowPanels = 2;
constexpr int k12RowSliceK = 512;  // Inputs in a K slice, so that a task's part of A stays in L2.

void pack_a(const float* x, size_t stride, int rows, int inputs, float* out) {
  for (int at = 0; at < inputs; at += kPackK) {
    for (int row = 0; row < rows; ++row, out += kPackK) {
      __builtin_memcpy(out, x + row * stride + at, sizeof(float) * kPackK);
    }
  }
}

template <int R>
__attribute__((noinline)) void microkernel_12row(const float* a, const char* b, int inputs,
                                                 bool accumulate, float* sums, Prefetch next) {
  constexpr int kStep = PairWeights::step_bytes, kPanelBytes = PairWeights::F::panel_bytes;
  if (inputs <= 0) __builtin_unreachable();  // As in FloatWeights.
  Tile<Dtype::bf16, R, k12RowPanels> tile;
  tile.resume(sums, accumulate);
  for (int at = 0; at < inputs; at += kPackK, a += R * kPackK) {
    next.fetch<2>();
    // Both operands come from L2, and arrive too late unless they are prefetched.
    UNROLL for (int i = 0; i < R * kPackK; i += kLanes) {
      __builtin_prefetch(a + 4 * R * kPackK + i);
    }
    UNROLL for (int i = 0; i < kPackK; i += 2, b += kStep) {
      UNROLL for (int p = 0; p < k12RowPanels; ++p) {
        __builtin_prefetch(b + 8 * kStep + p * kPanelBytes);
      }
      tile.step(a + i, kPackK, [&](int p) INLINE_LAMBDA { return b + p * kPanelBytes; });
    }
  }
  tile.write(sums, kBlockN);
}

template <class Slices>
void matmul_12row_from(const MatmulArgs& args, const Matmul12RowTask& task, float* scratch) {
  constexpr int kPasses = kBlockN / kPanel / k12RowPanels;
  const auto sums = reinterpret_cast<float (*)[kBlockM][kBlockN]>(scratch);
  const int inputs = args.weight.inputs, first_row = task.starts[0];
  const int slice_inputs = round_up(ceil_div(inputs, ceil_div(inputs, k12RowSliceK)), kPackK);
  alignas(64) char buffer[k12RowSliceK / 2 * PairWeights::step_bytes];
  Slices slices[kMax12RowBlocks];
  for (int i = 0; i < task.n_blocks; ++i) slices[i] = Slices::of(args.weight, task.n_block + i);
  // The tiles divide the prefetching of the next weights among them.
  const int prefetch_stride = ceil_div(kPackK * kBlockN, kPasses * task.tiles);
  for (int first = 0; first < inputs; first += slice_inputs) {
    const int count = min(slice_inputs, inputs - first);
    for (int n_block = 0; n_block < task.n_blocks; ++n_block) {
      const char* weights = slices[n_block].next(count / 2, buffer);
      // The next task's weights follow the last of this one's.
      const int following = n_block + 1 < task.n_blocks ? n_block + 1
                            : first + count < inputs    ? 0
                                                        : n_block;
      const char* ahead = slices[following].stored();
      for (int pass = 0; pass < kPasses; ++pass) {
        const int panel = pass * k12RowPanels;
        const char* b = weights + panel * PairWeights::F::panel_bytes;
        for (int tile = 0; tile < task.tiles;
             ++tile, ahead += 2 * prefetch_stride * (slice_inputs / kPackK)) {
          const int row = task.starts[tile], rows = task.starts[tile + 1] - row;
          const float* a = args.x + row * args.x_stride + first * rows;
          float* tile_sums = sums[n_block][row - first_row] + panel * kPanel;
          dispatch_rows<k12Rows, k12Rows / 2 + 1>(rows, [&](auto r) INLINE_LAMBDA {
            microkernel_12row<r.value>(a, b, count, first > 0, tile_sums, {ahead, prefetch_stride});
          });
        }
      }
    }
  }
  for (int n_block = 0; n_block < task.n_blocks; ++n_block) {
    write_sums(args, first_row, task.starts[task.tiles] - first_row, task.n_block + n_block,
               sums[n_block]);
  }
}

[[maybe_unused]] void matmul_12row(const MatmulArgs& args, const Matmul12RowTask& task,
                                   float* scratch) {
  if constexpr (kUse12RowKernel) {
    args.weight.n_block_offsets
        ? matmul_12row_from<DecompressedSlices<PairWeights>>(args, task, scratch)
        : matmul_12row_from<StoredSlices<PairWeights>>(args, task, scratch);
  }
}

}  // namespace
}  // namespace stoker
