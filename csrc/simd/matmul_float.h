// Matmul with float weights, and the epilogue that all matmuls share.
#pragma once

#include "bf16_compression.h"
#include "tile.h"

namespace stoker {
namespace {

// The size of a K slice of B. Every row tile reads it before the next is touched, so it stays in
// cache.
constexpr int kSliceBytes = 32 * 1024;
// The same for a single tile of rows. It has only to be long enough to hide the memory's latency.
constexpr int kSingleTileSliceBytes = 8192;
// How much of one stream is read before the next has its turn.
constexpr int kStreamSliceBytes = 768;
// How far ahead a thread prefetches if it reads only one stream.
constexpr int kInOrderPrefetchBytes = 4096;

// The weight policy of `matmul_n_block` for float weights. A policy gives the tile shape, the sizes
// of one step along K, and the microkernel.
template <Dtype D>
struct FloatWeights {
  using F = TileFormat<D>;
  static constexpr int rows = kTileRows;
  static constexpr int step_bytes = kBlockN * F::lane_bytes;
  static constexpr int a_words = F::a_words;
  static constexpr int prefetches = 1;  // Cache lines of a panel in a step.
  // How far ahead a stream prefetches. Any further only disturbs the processor's own prefetching.
  static constexpr int stream_prefetch_bytes = 384;
  static constexpr int panels(int rows) { return panels_for(rows); }
  static int steps(int inputs) { return inputs / F::interleave; }

  // Multiplies R rows by one K slice of an N block. With `accumulate`, it continues from `sums`.
  template <int R, int FirstPanel = 0>
  static __attribute__((noinline)) void microkernel(const float* x, size_t stride,
                                                    const char* weights, int steps, bool accumulate,
                                                    float* sums, Prefetch next) {
    for (int first = FirstPanel; first < kBlockN / kPanel; first += panels(R)) {
      multiply_panels<R>(x, stride, weights, first, steps, accumulate, sums, next, [](int) {});
    }
  }

  // `microkernel` for compressed bfloat16, which it also writes to `weights` in 16 bits. That takes
  // little time of its own, since it uses other ports than the multiplications do.
  template <int R>
  static __attribute__((noinline)) void decompressing_microkernel(const float* x, size_t stride,
                                                                  CompressedSteps& compressed,
                                                                  char* weights, int steps,
                                                                  bool accumulate, float* sums,
                                                                  Prefetch next) {
    CompressedSteps local = compressed;
    multiply_panels<R>(x, stride, weights, 0, steps, accumulate, sums, next,
                       [&](int step) INLINE_LAMBDA {
                         local.read<kBlockN / kLanes, false>([&](int v, Bits pairs) INLINE_LAMBDA {
                           store(weights + step * step_bytes + v * kVecBytes, pairs);
                           forget_loads();
                         });
                       });
    compressed = local;
    microkernel<R, panels(R)>(x, stride, weights, steps, accumulate, sums, next);
  }

 private:
  template <int R, class BeforeStep>
  static INLINE void multiply_panels(const float* a, size_t stride, const char* weights, int first,
                                     int steps, bool accumulate, float* sums, Prefetch& next,
                                     BeforeStep before_step) {
    // Were the loop optional, GCC would keep some sums from before it in registers of their own.
    if (steps <= 0) __builtin_unreachable();
    Tile<D, R, panels(R)> tile;
    tile.resume(sums + first * kPanel, accumulate);
    const char* b = weights + first * F::panel_bytes;
    for (int step = 0; step < steps; ++step, a += a_words, b += step_bytes) {
      if constexpr (kPrefetchesAcrossPages && R > kStreamRows) {
        static_assert(panels(R) == kPrefetchPages);
        next.fetch_across_pages();
      } else {
        next.fetch<panels(R)>();
      }
      before_step(step);
      tile.step(a, stride, [&](int p) INLINE_LAMBDA { return b + p * F::panel_bytes; });
    }
    tile.write(sums + first * kPanel, kBlockN);
  }
};

// The weight policy for weights of type D that WidenedSlices has converted to float32. It gives the
// bits of FloatWeights<D>.
template <Dtype D>
struct WidenedWeights {
  using Floats = FloatWeights<Dtype::f32>;
  static constexpr int rows = Floats::rows;
  static constexpr int a_words = k_interleave(D);
  static constexpr int step_bytes = a_words * Floats::step_bytes;
  static constexpr int prefetches = a_words * Floats::prefetches;
  static int steps(int inputs) { return inputs / a_words; }

  template <int R>
  static INLINE void microkernel(const float* x, size_t stride, const char* weights, int steps,
                                 bool accumulate, float* sums, Prefetch next) {
    Floats::microkernel<R>(x, stride, weights, steps * a_words, accumulate, sums, next);
  }
};

// The weight policy for compressed bfloat16 and up to kStreamRows rows, which decompresses in
// registers.
struct CompressedWeights : FloatWeights<Dtype::bf16> {
  template <int R>
  static __attribute__((noinline)) void microkernel(const float* x, size_t stride,
                                                    CompressedSteps& weights, int steps,
                                                    bool accumulate, float* sums, Prefetch next) {
    using Sums = Tile<Dtype::bf16, R, panels_for(R, kAccumulators * 2 / 3)>;
    const CompressedSteps start = weights;
    for (int first = 0; first < kBlockN; first += Sums::kVecs * kLanes) {
      Sums tile;
      tile.resume(sums + first, accumulate);
      CompressedSteps b = start;
      for (const float *a = x, *end = x + steps * a_words; a < end; a += a_words) {
        next.fetch<Sums::kVecs / kPanelVecs>();
        b.read<Sums::kVecs>(
            [&](int v, Bits pairs) INLINE_LAMBDA {
              UNROLL for (int r = 0; r < R; ++r) add_pairs(tile.sums[r][v], a + r * stride, pairs);
              if (R > 1) forget_loads();
            },
            first / kLanes);
      }
      tile.write(sums + first, kBlockN);
      weights = b;
    }
  }

 private:
  static INLINE void add_pairs(Vec& sum, const float* a, Bits pairs) {
    if constexpr (F::uses_dot) {
      sum = dot_bf16_pairs((Bits)splat(load<float>(a)), pairs, sum);
    } else {
      add_product(sum, splat(a[0]), even_bf16(pairs));
      add_product(sum, splat(a[1]), odd_bf16(pairs));
    }
  }
};

// The epilogue: multiplies an N block's sums by each output's float scale, if there are `scales`,
// adds the bias, and writes the outputs that the matrix holds.
INLINE void write_sums(const MatmulArgs& args, int first_row, int rows, int n_block,
                       const float (*sums)[kBlockN], const char* scales) {
  const int first = max(args.weight.first, n_block * kBlockN), skipped = first % kBlockN;
  const int count = min(args.weight.last, (n_block + 1) * kBlockN) - first;
  const float* bias = args.bias;
  const size_t stride = args.out.row_stride;
  float* const out = element_at(args.out, first_row, first);
  const auto write = [&](int count) INLINE_LAMBDA {
    for (int row = 0; row < rows; ++row) {
      for_each_vector(count, [&](int at, int n) INLINE_LAMBDA {
        Vec sum = load_partial(sums[row] + skipped + at, n);
        if (scales) sum *= load_partial(reinterpret_cast<const float*>(scales) + skipped + at, n);
        if (bias) sum += load_partial(bias + first + at, n);
        store_partial(out + row * stride + at, n, sum);
      });
    }
  };
  count == kBlockN ? write(kBlockN) : write(count);
}

}  // namespace
}  // namespace stoker
