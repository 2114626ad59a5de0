// Products of many rows with bfloat16 weights, in tiles of twice the usual height.
//
// A weight is widened once for each tile, on the ports that also multiply, so taller tiles waste
// less. Twelve rows have no registers for twelve addresses, and are first woven into one stream.
#pragma once

#include "floats.h"

namespace stoker {
namespace {

using TallWeights = FloatWeights<Dtype::bf16>;
constexpr bool kTall = kLanes == 16 && !kBf16Dot;
constexpr int kTallPanels = 2;
constexpr int kTallSlice = 512;  // Inputs. That much of a block's rows stays in L2.

void weave(const float* x, size_t stride, int rows, int inputs, float* out) {
  for (int at = 0; at < inputs; at += kStitch) {
    for (int row = 0; row < rows; ++row, out += kStitch) {
      __builtin_memcpy(out, x + row * stride + at, sizeof(float) * kStitch);
    }
  }
}

template <int R>
__attribute__((noinline)) void tall_slice(const float* left, const char* right, int inputs,
                                          bool resume, float* sums, Prefetch next) {
  constexpr int kStep = TallWeights::step_bytes, kPanelBytes = TallWeights::F::panel_bytes;
  Tile<Dtype::bf16, R, kTallPanels> tile;
  resume ? tile.read(sums, kGroup) : tile.clear();
  for (int at = 0; at < inputs; at += kStitch, left += R * kStitch) {
    next.fetch<2>();
    // Both operands come from L2, too late unless they are asked for.
    UNROLL for (int i = 0; i < R * kStitch; i += kLanes) {
      __builtin_prefetch(left + 4 * R * kStitch + i);
    }
    UNROLL for (int i = 0; i < kStitch; i += 2, right += kStep) {
      UNROLL for (int p = 0; p < kTallPanels; ++p) {
        __builtin_prefetch(right + 8 * kStep + p * kPanelBytes);
      }
      tile.step(left + i, kStitch, [&](int p) INLINED { return right + p * kPanelBytes; });
    }
  }
  tile.write(sums, kGroup);
}

[[maybe_unused]] void matmul_tall(const Matmul& job, const TallTask& task, float* scratch) {
  constexpr int kPasses = kGroup / kPanel / kTallPanels;
  const auto sums = reinterpret_cast<float (*)[kMatmulRows][kGroup]>(scratch);
  const int inputs = job.weight.inputs, top = task.starts[0];
  const int slice = round_up(ceil_div(inputs, ceil_div(inputs, kTallSlice)), kStitch);
  const auto weights = [&](int group, int first) {
    return group_at(job.weight, task.group + group) + size_t(first / 2) * TallWeights::step_bytes;
  };
  // The tiles share out the fetching of the weights that come next.
  const int share = ceil_div(kStitch * kGroup, kPasses * task.tiles);
  for (int first = 0; first < inputs; first += slice) {
    const int count = min(slice, inputs - first);
    for (int group = 0; group < task.groups; ++group) {
      const char* ahead = group + 1 < task.groups  ? weights(group + 1, first)
                          : first + count < inputs ? weights(0, first + count)
                                                   : weights(task.groups, 0);
      for (int pass = 0; pass < kPasses; ++pass) {
        const int panel = pass * kTallPanels;
        const char* right = weights(group, first) + panel * TallWeights::F::panel_bytes;
        for (int tile = 0; tile < task.tiles; ++tile, ahead += 2 * share * (slice / kStitch)) {
          const int row = task.starts[tile], rows = task.starts[tile + 1] - row;
          const float* left = job.x + row * job.x_stride + first * rows;
          float* own = sums[group][row - top] + panel * kPanel;
          with_rows<kTallRows, kTallRows / 2 + 1>(rows, [&](auto r) INLINED {
            tall_slice<r.value>(left, right, count, first > 0, own, {ahead, share});
          });
        }
      }
    }
  }
  for (int group = 0; group < task.groups; ++group) {
    write_sums(job, top, task.starts[task.tiles] - top, task.group + group, sums[group]);
  }
}

}  // namespace
}  // namespace stoker
