// Products with float weights, and what all products share.
#pragma once

#include "../matrix_kernels.h"
#include "tile.h"

namespace stoker {
namespace {

// Bytes of weights that all rows pass over before the next are touched: they stay in cache.
constexpr int kSliceBytes = 32 * 1024;
// A lone tile uses each weight once, so it only has to look past the memory's latency.
constexpr int kStreamAhead = 2048;

template <Dtype D>
struct FloatWeights {
  using F = Format<D>;
  static constexpr int rows = kRows;
  static constexpr int header_bytes = 0;
  static constexpr int step_bytes = kGroup * F::lane_bytes;
  static constexpr int left_words = F::left_words;
  static constexpr int fetches = 1;
  static constexpr int panels(int rows) { return panels_for(rows); }
  static constexpr bool one_pass(int rows) { return panels(rows) * kPanel == kGroup; }
  static int steps(int inputs) { return inputs / F::pack; }

  template <int R>
  static __attribute__((noinline)) void slice(const float* x, size_t stride, const char* weights,
                                              int steps, bool resume, float* sums, Prefetch next) {
    for (int first = 0; first < kGroup / kPanel; first += panels(R)) {
      Tile<D, R, panels(R)> tile;
      resume ? tile.read(sums + first * kPanel, kGroup) : tile.clear();
      const float* left = x;
      const char* right = weights + first * F::panel_bytes;
      for (int step = 0; step < steps; ++step, left += left_words, right += step_bytes) {
        next.fetch<panels(R)>();
        tile.step(left, stride, [&](int p) INLINED { return right + p * F::panel_bytes; });
      }
      tile.write(sums + first * kPanel, kGroup);
    }
  }
};

// Adds the bias to a group's sums, and writes those outputs that the matrix holds.
INLINE void write_sums(const Matmul& job, int first_row, int rows, int group,
                       const float (*sums)[kGroup]) {
  const Matrix& weight = job.weight;
  const int first = max(weight.first, group * kGroup),
            last = min(weight.last, (group + 1) * kGroup);
  for (int row = 0; row < rows; ++row) {
    float* out = job.out + size_t(first_row + row) * weight.outputs + first;
    each_vector(last - first, [&](int at, int count) INLINED {
      Vec sum = load_some(sums[row] + first % kGroup + at, count);
      if (job.bias) sum += load_some(job.bias + first + at, count);
      store_some(out + at, count, sum);
    });
  }
}

}  // namespace
}  // namespace stoker
