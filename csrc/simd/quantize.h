// Quantizes float weights to int8, int5 or int4 while they are loaded. A lane is an output channel.
#pragma once

#include "activations.h"

namespace stoker {
namespace {

INLINE Vec clamp(Vec x, float low, float high) {
  const Vec raised = max_skip_nan(x, splat(low));
  return raised < high ? raised : splat(high);
}

INLINE Vec reciprocal(Vec x) { return x > 1e-30f ? 1.0f / x : Vec{}; }

// The lanes of a vector that belong to the rows being loaded. `write` stores only those.
struct LaneRange {
  int first, last;

  template <class V>
  void write(char* to, V v) const {
    constexpr int width = sizeof(V) / kLanes;
    if (last - first == kLanes) return store(to, v);
    __builtin_memcpy(to + first * width, reinterpret_cast<char*>(&v) + first * width,
                     (last - first) * width);
  }
};

// The affine scale of one quant block: a weight is offset + step * q, for a signed B-bit q.
template <int B>
struct AffineScale {
  static constexpr float kLowest = -(1 << (B - 1)), kHighest = -kLowest - 1;
  Vec step, offset;

  Vec quantize(Vec x, Vec inverse) const {
    return round_nearest(clamp((x - offset) * inverse, kLowest, kHighest));
  }
};

// Searches for the scale with the least squared error. It tries steps a little wider and narrower
// than the block's range needs, and refits each by least squares to the integers that it chose.
// Input i of the block is at `x[i * kPanel]`.
template <int B>
AffineScale<B> search_scale(const float* x) {
  using Scale = AffineScale<B>;
  Vec low = load(x), high = low, sum{};
  for (int i = 0; i < kQuantBlock; ++i) {
    const Vec v = load(x + i * kPanel);
    low = v < low ? v : low;
    high = max_skip_nan(v, high);
    sum += v;
  }
  const Vec mean = sum / kQuantBlock;
  Scale best{Vec{}, mean};
  Vec best_gain{};
  constexpr float kExtraSteps[] = {-0.5f, 0, 0.4f, 0.8f, 1.3f};
  for (const float extra_steps : kExtraSteps) {
    const Vec step = (high - low) / (Scale::kHighest - Scale::kLowest + extra_steps);
    const Vec inverse = reciprocal(step);
    const Vec offsets[] = {low - Scale::kLowest * step, high - Scale::kHighest * step};
    for (const Vec offset : offsets) {
      Vec q_sum{}, squares{}, products{};
      for (int i = 0; i < kQuantBlock; ++i) {
        const Vec v = load(x + i * kPanel), q = Scale{step, offset}.quantize(v, inverse);
        q_sum += q;
        squares = mul_add(q, q, squares);
        products = mul_add(q, v - mean, products);
      }
      const Vec fitted = products * reciprocal(squares - q_sum * q_sum / kQuantBlock);
      const Vec gain = fitted * products;  // By how much it lowers the squared error.
      best.step = gain > best_gain ? fitted : best.step;
      best.offset = gain > best_gain ? mean - fitted * q_sum / kQuantBlock : best.offset;
      best_gain = max_skip_nan(gain, best_gain);
    }
  }
  return best;
}

// quantize_affine and quantize_int8 return the channels' scales.
template <int B>
Vec quantize_affine(const float* x, int blocks, LaneRange lanes, char* out, int channel,
                    float* scratch) {
  constexpr float kUnit = offset_unit(B);
  auto* block_scales = reinterpret_cast<AffineScale<B>*>(scratch);
  Vec channel_scale{};
  for (int b = 0; b < blocks; ++b) {
    block_scales[b] = search_scale<B>(x + b * kQuantBlock * kPanel);
    channel_scale = max_skip_nan(block_scales[b].step / 255.0f, channel_scale);
    channel_scale = max_skip_nan(abs(block_scales[b].offset) / (127 * kUnit), channel_scale);
  }
  for (int b = 0; b < blocks; ++b, out += block_bytes(B)) {
    const Vec step = round_nearest(clamp(block_scales[b].step * reciprocal(channel_scale), 1, 255));
    const Vec offset =
        round_nearest(clamp(block_scales[b].offset * reciprocal(channel_scale) / kUnit, -127, 127));
    const AffineScale<B> block_scale{step * channel_scale, offset * kUnit * channel_scale};
    const Vec inverse = reciprocal(block_scale.step);
    Bits fifth_bits{};
    for (int word = 0; word < 4; ++word) {
      Bits nibbles{};
      for (int i = 0; i < 8; ++i, x += kPanel) {
        const Ints q = __builtin_convertvector(block_scale.quantize(load(x), inverse), Ints);
        const Bits biased = (Bits)(q + (1 << (B - 1)));
        nibbles |= (biased & 15) << (i % 4 * 8 + i / 4 * 4);
        fifth_bits |= (biased >> 4) << (i % 4 * 8 + 2 * word + i / 4);
      }
      lanes.write(out + 4 * (word * kBlockN + channel), nibbles);
    }
    if (B == 5) lanes.write(out + 4 * (4 * kBlockN + channel), fifth_bits);
    char* steps_and_offsets = out + qweight_bytes(B) + channel;
    lanes.write(steps_and_offsets, low_bytes(__builtin_convertvector(step, Ints)));
    lanes.write(steps_and_offsets + kBlockN, low_bytes(__builtin_convertvector(offset, Ints)));
  }
  return channel_scale;
}

// The least scale at which no half of a block has a norm above kMaxHalfNorm. It is computed in
// units of `scale`, so that no square overflows.
Vec scale_for_short_sums(const float* x, int blocks, Vec scale) {
  const Vec inverse = reciprocal(scale);
  Vec largest = splat(kMaxHalfNorm * kMaxHalfNorm);
  for (int b = 0; b < blocks; ++b) {
    Vec squares[2] = {};
    UNROLL for (int i = 0; i < kQuantBlock; ++i, x += kPanel) {
      const Vec v = load(x) * inverse;
      squares[i / 2 % 2] = mul_add(v, v, squares[i / 2 % 2]);
    }
    largest = max_skip_nan(squares[0], max_skip_nan(squares[1], largest));
  }
  return scale * (sqrt(largest) / kMaxHalfNorm);
}

Vec quantize_int8(const float* x, int blocks, LaneRange lanes, char* out, int channel) {
  Vec absmax{};
  for (int i = 0; i < blocks * kQuantBlock; ++i) {
    absmax = max_skip_nan(abs(load(x + i * kPanel)), absmax);
  }
  Vec channel_scale = absmax / 127.0f;
  if (kShortSums) channel_scale = scale_for_short_sums(x, blocks, channel_scale);
  const Vec inverse = reciprocal(channel_scale);
  for (int word = 0; word < blocks * kQuantBlock / 4; ++word) {
    Bits bytes{};
    for (int i = 0; i < 4; ++i, x += kPanel) {
      const Vec q = round_nearest(clamp(load(x) * inverse, -127, 127));
      bytes |= (Bits)(__builtin_convertvector(q, Ints) + 128) << 8 * i;
    }
    lanes.write(out + 4 * (word * kBlockN + channel), bytes);
  }
  return channel_scale;
}

void quantize(const float* columns, int first, int count, const PackedMatrix& into,
              float* scratch) {
  const int blocks = ceil_div(into.inputs, kQuantBlock);
  char* n_block = n_block_at(into, first / kBlockN);
  for (int row = first / kLanes * kLanes; row < first + count; row += kLanes) {
    const LaneRange lanes{max(first - row, 0), min(first + count - row, kLanes)};
    const float* x = columns + row % kPanel;
    const int channel = row % kBlockN;
    char* out = n_block + 4 * kBlockN;
    Vec channel_scale = into.bits == 8 ? quantize_int8(x, blocks, lanes, out, channel)
                        : into.bits == 5
                            ? quantize_affine<5>(x, blocks, lanes, out, channel, scratch)
                            : quantize_affine<4>(x, blocks, lanes, out, channel, scratch);
    // A non-finite weight makes its channel's scale NaN, so that it cannot go unnoticed.
    for (int i = 0; i < into.inputs; ++i) channel_scale += load(x + i * kPanel) * 0.0f;
    lanes.write(n_block + 4 * channel, channel_scale);
  }
}

}  // namespace
}  // namespace stoker
