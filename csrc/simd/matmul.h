// Some rows times one group of a packed matrix.
#pragma once

#include "integers.h"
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

template <class W>
void multiply(const Matmul& job, int first_row, int rows, int group) {
  alignas(64) float sums[kMatmulRows][kGroup];
  const int steps = W::steps(job.weight.inputs), tiles = ceil_div(rows, W::rows);
  const char* header = job.weight.data + group * group_bytes(job.weight);
  const bool streaming = tiles == 1 && (W::header_bytes || W::panels(rows) * kPanel == kGroup);
  const int slices = streaming ? 1 : ceil_div(steps, kSliceBytes / W::step_bytes);
  const int slice = ceil_div(steps, slices), fetches = W::fetches * kGroup / kPanel;

  for (int first = 0; first < steps; first += slice) {
    const int count = min(slice, steps - first);
    const char* right = header + W::header_bytes + size_t(first) * W::step_bytes;
    // The tiles share out the fetching of the next slice, so that memory never stands idle.
    const char* ahead = right + (streaming ? kStreamAhead : count * W::step_bytes);
    const int share = ceil_div(W::step_bytes, fetches * tiles);
    for (int tile = 0; tile < tiles; ++tile) {
      const int row = tile_start(tile, tiles, rows);
      const float* left = job.x + (first_row + row) * job.x_stride + first * W::left_words;
      const Prefetch next{ahead + tile * share * count * fetches, share};
      with_rows<W::rows>(tile_start(tile + 1, tiles, rows) - row, [&](auto r) INLINED {
        W::template slice<r.value>(left, job.x_stride, right, count, first > 0, sums[row], next);
      });
    }
  }

  const int column = group * kGroup, columns = min(kGroup, job.weight.outputs - column);
  for (int row = 0; row < rows; ++row) {
    float* out = job.out + size_t(first_row + row) * job.weight.outputs + column;
    for (int at = 0; at < columns; at += kLanes) {
      Vec sum = load(sums[row] + at);
      if (W::header_bytes) sum *= load(header + 4 * at);
      if (job.bias) sum += load_some(job.bias + column + at, columns - at);
      store_some(out + at, columns - at, sum);
    }
  }
}

void matmul(const Matmul& job, int first_row, int rows, int group) {
  if (job.weight.bits == 8) return multiply<IntegerWeights<8>>(job, first_row, rows, group);
  if (job.weight.bits == 4) return multiply<IntegerWeights<4>>(job, first_row, rows, group);
  with_dtype(job.weight.type,
             [&](auto d) { multiply<FloatWeights<d.value>>(job, first_row, rows, group); });
}

int left_words(const Matrix& weight) {
  if (weight.bits) return ceil_div(weight.inputs, kBlock) * kLeftBlockWords;
  return kBf16Dot && weight.type == Dtype::bf16 ? weight.inputs / 2 : 0;
}

void prepare_left(const Matrix& weight, const float* x, float* row) {
  if (weight.bits == 8) return quantize_left<8>(x, weight.inputs, row);
  if (weight.bits == 4) return quantize_left<4>(x, weight.inputs, row);
  for (int at = 0; at < weight.inputs; at += kLanes) {
    Format<Dtype::bf16>::put_left(row, at, load_some(x + at, weight.inputs - at));
  }
}

}  // namespace
}  // namespace stoker
