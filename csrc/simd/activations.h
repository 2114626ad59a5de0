// Quantizes activations to int8, for the matmuls with integer and FP4 weights.
#pragma once

#include "../matmul_kernels.h"
#include "vec_math.h"

namespace stoker {
namespace {

// Without a byte dot, x86 multiplies bytes into pairs that saturate at 16 bits, and the fastest way
// on is to add those in 16 bits too. A quant block then has two sums, one for each *half*: inputs
// 0 and 1 of every four, and inputs 2 and 3.
//
// With weights of up to five bits, neither can overflow. For int8 weights, both operands are scaled
// so that the Euclidean norm of a half is at most 181. By Cauchy-Schwarz, its sum is then below
// 2^15. That bound is seldom much tighter than the one on the largest value.
constexpr bool kShortSums = !kHasByteDot;
constexpr float kMaxHalfNorm = 179;  // Rounding 16 values adds up to 2.

// kQuantBlock activations of one row.
struct ActivationBlock {
  float scale;
  float total;  // The dequantized sum, which a weight's offset or zero point multiplies.
  // The accumulator's initial value, which cancels the bias of unsigned weights. Only NVFP4, with
  // two groups in a block, has a second.
  int32_t initial[2];
  int32_t words[kQuantBlock / 4];  // Four int8 in each.
};

// The same for int8 weights that came quantized, and so have no bound on their norms. With
// kShortSums they are multiplied as 16-bit values: `words` holds bytes 0 and 2 of each word, and
// `odd_words` bytes 1 and 3.
struct WideActivationBlock : ActivationBlock {
  int32_t odd_words[kQuantBlock / 4];
};

// encoder_rows.cpp copies the blocks of an N block in pieces of 32 bytes.
static_assert(sizeof(ActivationBlock) % 16 == 0 && sizeof(WideActivationBlock) % 16 == 0);

// Rounds to the nearest integer, ties to even.
INLINE Vec round_nearest(Vec x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

// Gives each lane the sum of the lanes in its half.
INLINE Vec sum_halves(Vec v) {
  UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    if (distance != 2) v += swap_lanes(v, distance);
  }
  return v;
}

constexpr int kBlockVecs = kQuantBlock / kLanes;

// By how much a block that spans [-127, 127] must shrink for int8 weights and kShortSums. Besides
// the norms, the sum of a pair must be at most 127, since an unsigned weight is up to 255.
INLINE float short_sum_divisor(const Vec (&values)[kBlockVecs]) {
  Vec squares{}, largest = splat(127);
  UNROLL for (const Vec v : values) {
    squares = mul_add(v, v, squares);
    largest = max_skip_nan(abs(v + swap_lanes(v, 1)), largest);
  }
  const Vec norms = sum_halves(squares) * (127 * 127 / (kMaxHalfNorm * kMaxHalfNorm));
  return __builtin_sqrtf(reduce_max(max_skip_nan(norms, largest * largest))) / 127;
}

// Quantizes up to kLanes blocks. Each has a lane in the vectors of maxima, scales and sums.
template <class F>
INLINE void quantize_blocks(const float* x, int blocks, typename F::Activations* out) {
  constexpr bool kHasShortSums = kShortSums && !F::is_wide;
  // As integers, so that a NaN is the largest and is not lost.
  const auto larger = [](Vec a, Vec b)
                          INLINE_LAMBDA { return (Vec)((Ints)a > (Ints)b ? (Ints)a : (Ints)b); };
  Vec magnitudes[kLanes];
  UNROLL for (int b = 0; b < kLanes; ++b) {
    const float* block = x + min(b, blocks - 1) * kQuantBlock;
    magnitudes[b] = abs(load(block));
    UNROLL for (int v = 1; v < kBlockVecs; ++v) {
      magnitudes[b] = larger(abs(load(block + v * kLanes)), magnitudes[b]);
    }
  }
  const Vec absmax = reduce_each(magnitudes, larger);
  float inverses[kLanes], scales[kLanes];
  store(inverses, absmax > 1e-30f ? 127.0f / absmax : Vec{});
  store(scales, absmax / 127.0f);

  // With short sums, the second half's sum is in the upper 16 bits.
  const Ints is_upper = kHasShortSums ? (lane_indices() & 2) != 0 : Ints{};
  Vec sums[F::groups][kLanes];
  for (int b = 0; b < blocks; ++b, x += kQuantBlock) {
    Vec values[kBlockVecs];
    UNROLL for (int v = 0; v < kBlockVecs; ++v) values[v] = load(x + v * kLanes) * inverses[b];
    if constexpr (kHasShortSums && F::bits == 8) {
      const float divisor = short_sum_divisor(values);
      UNROLL for (Vec& v : values) v *= 1 / divisor;
      scales[b] *= divisor;
    }
    auto* bytes = reinterpret_cast<int8_t*>(out[b].words);
    UNROLL for (int group = 0; group < F::groups; ++group) {
      Bits sum{};
      UNROLL for (int i = 0; i < kBlockVecs / F::groups; ++i, bytes += kLanes) {
        // The integer is in the low bits.
        const Vec shifted = values[group * kBlockVecs / F::groups + i] + 0x1.8p23f;
        sum += (Bits)shifted - (Bits)splat(0x1.8p23f);
        store(bytes, low_bytes((Ints)shifted));
      }
      sums[group][b] = (Vec)(is_upper ? sum << 16 : sum);
    }
    if constexpr (F::is_wide) {
      typedef int16_t Pairs __attribute__((vector_size(kQuantBlock)));
      const auto pairs = load<Pairs>(out[b].words);
      store(out[b].words, Pairs(pairs << 8) >> 8);
      store(out[b].odd_words, pairs >> 8);
    }
  }

  Ints total{};
  int32_t initials[F::groups][kLanes];
  UNROLL for (int group = 0; group < F::groups; ++group) {
    for (int b = blocks; b < kLanes; ++b) sums[group][b] = Vec{};
    const auto plus = [](Vec a, Vec b) INLINE_LAMBDA { return (Vec)((Bits)a + (Bits)b); };
    const Ints both = absmax < kInfinity ? (Ints)reduce_each(sums[group], plus) : Ints{};
    const Ints low = (Ints)((Bits)both << 16) >> 16, high = (both - low) >> 16;
    const Bits first = (Bits)(-F::bias * low), second = (Bits)(-F::bias * high);
    store(initials[group], kHasShortSums ? (first & 0xFFFF) | second << 16 : first);
    total += low + high;
  }
  float totals[kLanes];
  store(totals, __builtin_convertvector(total, Vec) * load(scales) * F::offset_rescale);
  for (int b = 0; b < blocks; ++b) {
    out[b].scale = scales[b] * F::rescale;
    out[b].total = totals[b];
    UNROLL for (int group = 0; group < F::groups; ++group) out[b].initial[group] =
        initials[group][b];
  }
}

// Quantizes one row of activations, for weights of the block format F.
template <class F>
void quantize_activations(const float* x, int count, float* row) {
  auto* out = reinterpret_cast<typename F::Activations*>(row);
  float padded[kQuantBlock];
  for (int blocks; count > 0; count -= blocks * kQuantBlock, x += blocks * kQuantBlock) {
    blocks = max(1, min(kLanes, count / kQuantBlock));
    if (count < kQuantBlock) {
      for (int i = 0; i < kQuantBlock; ++i) padded[i] = i < count ? x[i] : 0;
      x = padded;
    }
    quantize_blocks<F>(x, blocks, out);
    out += blocks;
  }
}

}  // namespace
}  // namespace stoker
