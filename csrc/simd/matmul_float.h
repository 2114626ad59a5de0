// Matmul with float weights, and the epilogue that all matmuls share.
#pragma once

#include "../matmul_kernels.h"
#include "tile.h"

namespace stoker {
namespace {

// The size of a K slice of B. Every row tile reads it before the next is touched, so it stays in
// cache.
constexpr int kSliceBytes = 32 * 1024;
// The prefetch distance for a single row tile. It uses each weight once, so it only has to hide the
// memory's latency.
constexpr int kPrefetchBytes = 2048;
// How much of one stream is read before the next has its turn, and how far ahead each prefetches.
constexpr int kStreamSliceBytes = 1024;

// The weight policy of `matmul_n_block` for float weights. A policy gives the tile shape, the sizes
// of one step along K, and the microkernel.
template <Dtype D>
struct FloatWeights {
  using F = TileFormat<D>;
  static constexpr int rows = kTileRows;
  static constexpr int stream_rows = kFloatStreamRows;
  static constexpr int header_bytes = 0;
  static constexpr int step_bytes = kBlockN * F::lane_bytes;
  static constexpr int a_words = F::a_words;
  static constexpr int prefetches = 1;  // Cache lines of a panel in a step.
  static constexpr int panels(int rows) { return panels_for(rows); }
  static constexpr bool is_single_pass(int rows) { return panels(rows) * kPanel == kBlockN; }
  static int steps(int inputs) { return inputs / F::interleave; }

  // Multiplies R rows by one K slice of an N block. With `accumulate`, it continues from `sums`.
  template <int R>
  static __attribute__((noinline)) void microkernel(const float* x, size_t stride,
                                                    const char* weights, int steps, bool accumulate,
                                                    float* sums, Prefetch next) {
    for (int first = 0; first < kBlockN / kPanel; first += panels(R)) {
      Tile<D, R, panels(R)> tile;
      if (accumulate) {
        tile.read(sums + first * kPanel, kBlockN);
      } else {
        tile.clear();
      }
      const float* a = x;
      const char* b = weights + first * F::panel_bytes;
      for (int step = 0; step < steps; ++step, a += a_words, b += step_bytes) {
        next.fetch<panels(R)>();
        tile.step(a, stride, [&](int p) INLINE_LAMBDA { return b + p * F::panel_bytes; });
      }
      tile.write(sums + first * kPanel, kBlockN);
    }
  }
};

// Multiplies an N block's sums by each output channel's float scale.
INLINE void scale_channels(const char* scales, int rows, float (*sums)[kBlockN]) {
  for (int row = 0; row < rows; ++row) {
    for (int at = 0; at < kBlockN; at += kLanes) {
      store(sums[row] + at, load(sums[row] + at) * load(scales + 4 * at));
    }
  }
}

// The epilogue: adds the bias to an N block's sums, and writes the outputs that the matrix holds.
INLINE void write_sums(const MatmulArgs& args, int first_row, int rows, int n_block,
                       const float (*sums)[kBlockN]) {
  const PackedMatrix& weight = args.weight;
  const int first = max(weight.first, n_block * kBlockN);
  const int last = min(weight.last, (n_block + 1) * kBlockN);
  for (int row = 0; row < rows; ++row) {
    float* out = args.out + size_t(first_row + row) * weight.outputs + first;
    for_each_vector(last - first, [&](int at, int count) INLINE_LAMBDA {
      Vec sum = load_partial(sums[row] + first % kBlockN + at, count);
      if (args.bias) sum += load_partial(args.bias + first + at, count);
      store_partial(out + at, count, sum);
    });
  }
}

}  // namespace
}  // namespace stoker
