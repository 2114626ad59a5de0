// The weight policies for AMX. The packed layouts are those that its tiles load.
//
// Tiles 0 to 3 hold the sums of an N block's four panels. Tile 4 holds A, and 5 to 7 take turns
// to hold B, so that a load need not wait for the product before it.
#pragma once

#include "amx.h"
#include "matmul_int.h"

namespace stoker {
namespace {

constexpr int kTileOfA = 4;
constexpr int tile_of_b(int panel) { return 5 + panel % 3; }

template <class Body>
INLINE void for_each_panel(Body body) {
  body(Constant<0>{}), body(Constant<1>{}), body(Constant<2>{}), body(Constant<3>{});
}

// The thread's configuration, or null. It lasts only for one task: the state would otherwise be
// saved at every context switch, and a fork would not inherit it.
thread_local const TileConfig* current_config = nullptr;

constexpr TileConfig make_config(int rows, int words) {
  TileConfig config;
  for (int tile = 0; tile < 8; ++tile) {
    config.rows[tile] = tile <= kTileOfA ? rows : words;
    config.row_bytes[tile] = tile == kTileOfA ? 4 * words : 4 * kPanel;
  }
  return config;
}

// Shapes the tiles for R rows of A, of this many words each.
template <int R, int Words>
INLINE void use_tiles() {
  static constexpr TileConfig config = make_config(R, Words);
  if (current_config != &config) tile_configure(*(current_config = &config));
}

INLINE void release_tiles() {
  if (current_config) tile_release();
  current_config = nullptr;
}

// bfloat16 weights and activations, a quant block's inputs at a time. AMX adds in an order of its
// own, so a single row takes it too.
struct AmxBf16Weights {
  static constexpr int rows = kAmxRows;
  static constexpr int step_bytes = qweight_bytes(16);
  static constexpr int a_words = kQuantBlock / 2;
  static constexpr int prefetches = a_words;
  static constexpr int stream_prefetch_bytes = 1024;
  static int steps(int inputs) { return ceil_div(inputs, kQuantBlock); }

  template <int R>
  static void microkernel(const float* x, size_t stride, const char* weights, int steps,
                          bool accumulate, float* sums, Prefetch next) {
    use_tiles<R, a_words>();
    multiply(x, stride, weights, steps, accumulate, sums, next);
  }

 private:
  static __attribute__((noinline)) void multiply(const float* x, size_t stride, const char* weights,
                                                 int steps, bool accumulate, float* sums,
                                                 Prefetch next) {
    for_each_panel([&](auto p) INLINE_LAMBDA {
      accumulate ? tile_load<p.value>(sums + p.value * kPanel, 4 * kBlockN) : tile_zero<p.value>();
    });
    for (int step = 0; step < steps; ++step, x += a_words, weights += step_bytes) {
      tile_load<kTileOfA>(x, 4 * stride);
      for_each_panel([&](auto p) INLINE_LAMBDA {
        next.fetch<prefetches>();
        tile_load<tile_of_b(p.value)>(weights + 4 * p.value * kPanel, 4 * kBlockN);
        tile_dot_bf16<p.value, kTileOfA, tile_of_b(p.value)>();
      });
    }
    for_each_panel(
        [&](auto p) INLINE_LAMBDA { tile_store<p.value>(sums + p.value * kPanel, 4 * kBlockN); });
  }
};

// Blocks of the format F, which has one group and a byte for each weight. Integer sums are exact,
// so this gives the bits of IntegerWeights<F>, which is faster for a few rows.
template <class F>
struct AmxIntegerWeights {
  static constexpr int rows = kAmxRows;
  static constexpr int step_bytes = F::step_bytes;
  static constexpr int a_words = sizeof(ActivationBlock) / 4;
  static constexpr int prefetches = 8;
  static int steps(int inputs) { return ceil_div(inputs, kQuantBlock); }

  template <int R>
  static void microkernel(const float* x, size_t stride, const char* weights, int steps,
                          bool accumulate, float* sums, Prefetch next) {
    use_tiles<R, kBlockWords>();
    if (!accumulate) __builtin_memset(sums, 0, sizeof(float) * R * kBlockN);
    multiply(x, stride, R, weights, steps, sums, next);
  }

 private:
  // The tiles work one block ahead of the vectors that scale their sums.
  static __attribute__((noinline)) void multiply(const float* x, size_t stride, int rows,
                                                 const char* weights, int steps, float* sums,
                                                 Prefetch next) {
    alignas(64) int32_t dots[2][kAmxRows][kBlockN];
    const auto a = [&](int row, int step) INLINE_LAMBDA -> auto& {
      return reinterpret_cast<const ActivationBlock*>(x + row * stride)[step];
    };
    const auto multiply_block = [&](int step) INLINE_LAMBDA {
      tile_load<kTileOfA>(a(0, step).words, 4 * stride);
      for_each_panel([&](auto p) INLINE_LAMBDA {
        next.fetch<prefetches>();
        tile_zero<p.value>();
        tile_load<tile_of_b(p.value)>(weights + step * step_bytes + 4 * p.value * kPanel,
                                      4 * kBlockN);
        tile_dot_bytes<p.value, kTileOfA, tile_of_b(p.value)>();
      });
      for_each_panel([&](auto p) INLINE_LAMBDA {
        tile_store<p.value>(dots[step % 2][0] + p.value * kPanel, 4 * kBlockN);
      });
    };
    multiply_block(0);
    for (int step = 0; step < steps; ++step) {
      if (step + 1 < steps) multiply_block(step + 1);
      for (int at = 0; at < kBlockN; at += kLanes) {
        const GroupScale<F> scale(weights + step * step_bytes, 0, at);
        for (int row = 0; row < rows; ++row) {
          const ActivationBlock& block = a(row, step);
          const Ints dot = load<Ints>(dots[step % 2][row] + at) + block.initial[0];
          float* sum = sums + row * kBlockN + at;
          store(sum, scale.add(load(sum), dot, block));
        }
      }
    }
  }
};

}  // namespace
}  // namespace stoker
