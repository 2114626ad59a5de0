// Matmul of int8 activations with int8 or int4 weights. matmul_kernels.h describes the formats.
//
// A quant block's sum is exact in integers, and blocks are added in order, so these kernels too
// give the same bits for any batch.
#pragma once

#include "../matmul_kernels.h"
#include "tile.h"

namespace stoker {
namespace {

// kQuantBlock activations of one row, quantized to int8.
struct ActivationBlock {
  float scale;
  float total;  // The dequantized sum, which a weight's offset or zero point multiplies.
  // The accumulator's initial value, which cancels the bias of unsigned weights. Only NVFP4, with
  // two groups in a block, has a second.
  int32_t initial[2];
  // Four int8 in each word. Where products are taken in 16 bits, words[0] holds bytes 0 and 2 of
  // each word, sign-extended, and words[1] holds bytes 1 and 3.
  int32_t words[2][kQuantBlock / 4];
};
static_assert(sizeof(ActivationBlock) == 4 * kActivationBlockWords);

// Without VNNI, x86's byte products saturate at 16 bits. So int8 weights are multiplied as 16-bit
// values, while the sum of an int4 block fits in 16 bits.
template <int B>
constexpr bool kWidened = B == 8 && !kHasByteDot;
template <int B>
constexpr bool kShortSums = B == 4 && !kHasByteDot;

// Adds the products of decoded 4-bit weights and int8 activations to an accumulator, which without
// VNNI is two 16-bit sums.
INLINE Ints add_small_products(Bits weights, Ints inputs, Ints dot) {
  if constexpr (kHasByteDot) return dot_bytes(weights, inputs, dot);
  return (Ints)((UnsignedShorts)dot + (UnsignedShorts)dot_byte_pairs(weights, inputs));
}
INLINE Ints finish_small_products(Ints dot) {
  return kHasByteDot ? dot : dot_shorts((Shorts)dot, Shorts{} + 1);
}

// Rounds to the nearest integer, ties to even.
INLINE Vec round_nearest(Vec x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

// Quantizes one row of activations to ActivationBlocks, for weights of B bits.
template <int B>
void quantize_activations(const float* x, int count, float* row) {
  typedef int16_t Pairs __attribute__((vector_size(kQuantBlock)));
  auto* block = reinterpret_cast<ActivationBlock*>(row);
  for (int first = 0; first < count; first += kQuantBlock, ++block) {
    Vec values[kQuantBlock / kLanes];
    Ints magnitudes{};  // As integers, so that a NaN is the largest and is not lost.
    UNROLL for (int v = 0; v < kQuantBlock / kLanes; ++v) {
      values[v] = load_partial(x + first + v * kLanes, count - first - v * kLanes);
      const Ints magnitude = (Ints)values[v] & 0x7FFFFFFF;
      magnitudes = magnitude > magnitudes ? magnitude : magnitudes;
    }
    const float absmax = reduce_lanes(
        (Vec)magnitudes, [](Vec a, Vec b) INLINE_LAMBDA { return (Ints)a > (Ints)b ? a : b; });
    const float inverse = absmax > 1e-30f ? 127 / absmax : 0;
    Vec sum{};
    int8_t bytes[kQuantBlock];
    // Written in place where possible: a wide load of `bytes` would stall on the narrow stores.
    int8_t* const out = kWidened<B> ? bytes : reinterpret_cast<int8_t*>(block->words[0]);
    UNROLL for (int v = 0; v < kQuantBlock / kLanes; ++v) {
      const Vec shifted = values[v] * inverse + 0x1.8p23f;  // The integer is in the low bits.
      sum += shifted - 0x1.8p23f;
      store(out + v * kLanes, low_bytes((Ints)shifted));
    }
    const float total = absmax < kInfinity ? reduce_sum(sum) : 0;
    block->scale = absmax / 127;
    block->total = total * block->scale;
    block->initial[0] =
        kShortSums<B> ? uint16_t(-4 * int(total)) * 0x10001u : -int(total) * (1 << (B - 1));
    if constexpr (kWidened<B>) {
      Pairs pairs;
      __builtin_memcpy(&pairs, bytes, kQuantBlock);
      store(block->words[0], Pairs(pairs << 8) >> 8);
      store(block->words[1], pairs >> 8);
    }
  }
}

// The base of a weight policy W whose step is one quant block of int8 activations.
// `W::multiply_block` multiplies R rows by one block of P panels, and adds to `sum_at(r, v)`.
template <class W>
struct QuantBlockLoops {
  // With 32 wide registers the float sums stay in registers too, since storing them costs a fifth
  // of a block's time. Sixteen registers cannot hold twelve sums as well as the partial products.
  static constexpr bool kSumsInRegisters = kLanes == 16;
  static constexpr int kSums = kSumsInRegisters ? kAccumulators / 2 : kAccumulators * 2 / 3;
  static constexpr int rows = kSums / kPanelVecs < kMaxTileRows ? kSums / kPanelVecs : kMaxTileRows;
  static constexpr int stream_rows = kIntegerStreamRows;
  static constexpr int a_words = kActivationBlockWords;
  static constexpr int panels(int rows) { return panels_for(rows, kSums); }
  static constexpr bool is_single_pass(int rows) {
    return !kSumsInRegisters || panels(rows) * kPanel == kBlockN;
  }
  static int steps(int inputs) { return ceil_div(inputs, kQuantBlock); }

  template <int R>
  static __attribute__((noinline)) void microkernel(const float* x, size_t stride,
                                                    const char* weights, int steps, bool accumulate,
                                                    float* sums, Prefetch next) {
    constexpr int P = panels(R);
    if constexpr (kSumsInRegisters) {
      _Pragma("GCC unroll 1") for (int first = 0; first < kBlockN; first += P * kPanel) {
        Tile<Dtype::f32, R, P> tile;
        if (accumulate) {
          tile.read(sums + first, kBlockN);
        } else {
          tile.clear();
        }
        for (int step = 0; step < steps; ++step) {
          W::template multiply_block<R, P>(
              x + step * a_words, stride, weights + size_t(step) * W::step_bytes, first, next,
              [&](int r, int v) INLINE_LAMBDA -> Vec& { return tile.sums[r][v]; });
        }
        tile.write(sums + first, kBlockN);
      }
    } else {
      if (!accumulate) __builtin_memset(sums, 0, sizeof(float) * R * kBlockN);
      for (int step = 0; step < steps; ++step, x += a_words, weights += W::step_bytes) {
        _Pragma("GCC unroll 1") for (int first = 0; first < kBlockN; first += P * kPanel) {
          W::template multiply_block<R, P>(
              x, stride, weights, first, next, [&](int r, int v) INLINE_LAMBDA -> StoredVec& {
                return *reinterpret_cast<StoredVec*>(sums + first + r * kBlockN + v * kLanes);
              });
        }
      }
    }
  }

 private:
  typedef float StoredVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
};

// The weight policy for B-bit integers. With `HasSteps`, each quant block ends in its own steps and
// offsets.
template <int B, bool HasSteps = B == 4>
struct IntegerWeights : QuantBlockLoops<IntegerWeights<B, HasSteps>> {
  static constexpr int header_bytes = 4 * kBlockN;  // Each output channel's scale.
  static constexpr int step_bytes = HasSteps ? block_bytes(B) : qweight_bytes(B);
  static constexpr int prefetches = B == 8 ? 8 : 5;  // Cache lines of a panel in a step.

  template <int R, int P, class Sum>
  static INLINE void multiply_block(const float* x, size_t stride, const char* weights, int first,
                                    Prefetch& next, Sum sum_at) {
    constexpr int kVecs = P * kPanelVecs;
    const auto a = [&](int r) INLINE_LAMBDA {
      return reinterpret_cast<const ActivationBlock*>(x + r * stride);
    };
    Ints dots[R][kVecs];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < kVecs; ++v) dots[r][v] = Ints{} + a(r)->initial[0];
    }
    const char* b = weights + 4 * first;
    const auto add = [&](int half, int word, auto unpack) INLINE_LAMBDA {
      Bits lanes[kVecs];
      UNROLL for (int v = 0; v < kVecs; ++v) lanes[v] = unpack(load<Bits>(b + 4 * kLanes * v));
      UNROLL for (int r = 0; r < R; ++r) {
        const Ints inputs = Ints{} + a(r)->words[half][word];
        UNROLL for (int v = 0; v < kVecs; ++v) {
          Ints& dot = dots[r][v];
          if constexpr (kWidened<B>) {
            dot += dot_shorts((Shorts)lanes[v], (Shorts)inputs);
          } else if constexpr (B == 4) {
            dot = add_small_products(lanes[v], inputs, dot);
          } else {
            dot = dot_bytes(lanes[v], inputs, dot);
          }
          keep_in_register(dot);
        }
      }
      asm volatile("" ::: "memory");  // As in Tile::step.
    };
    _Pragma("GCC unroll 2") for (int i = 0; i < B; ++i, b += 4 * kBlockN) {
      next.fetch<P>();
      if constexpr (B == 4) {
        add(0, 2 * i, [](Bits w) INLINE_LAMBDA { return w & 0x0F0F0F0F; });
        add(0, 2 * i + 1, [](Bits w) INLINE_LAMBDA { return w >> 4 & 0x0F0F0F0F; });
      } else if constexpr (kWidened<B>) {
        add(0, i, [](Bits w) INLINE_LAMBDA { return w & 0x00FF00FF; });
        add(1, i, [](Bits w) INLINE_LAMBDA { return (Bits)((UnsignedShorts)w >> 8); });
      } else {
        add(0, i, [](Bits w) INLINE_LAMBDA { return w; });
      }
    }
    if constexpr (B == 4) next.fetch<P>();

    const char* steps_and_offsets = weights + 4 * kBlockN * B + first;
    UNROLL for (int v = 0; v < kVecs; ++v) {
      Vec step{}, offset{};
      if constexpr (HasSteps) {
        step = __builtin_convertvector(load_bytes(steps_and_offsets + v * kLanes), Vec) + 128.0f;
        offset = __builtin_convertvector(load_bytes(steps_and_offsets + kBlockN + v * kLanes), Vec);
        offset *= kOffsetUnit;
      }
      UNROLL for (int r = 0; r < R; ++r) {
        const Ints int_dot = B == 4 ? finish_small_products(dots[r][v]) : dots[r][v];
        Vec dot = __builtin_convertvector(int_dot, Vec);
        Vec sum = sum_at(r, v);
        if constexpr (HasSteps) {
          dot *= step;
          sum = mul_add(offset, splat(a(r)->total), sum);
        }
        sum_at(r, v) = mul_add(dot, splat(a(r)->scale), sum);
      }
    }
  }
};

}  // namespace
}  // namespace stoker
