// Quantizes float weights to int8 or int4 while they are loaded. A lane is an output channel.
#pragma once

#include "matmul_int.h"

namespace stoker {
namespace {

INLINE Vec clamp(Vec x, float low, float high) {
  const Vec raised = max_skip_nan(x, splat(low));
  return raised < high ? raised : splat(high);
}

INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7FFFFFFF); }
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

// The affine scale of one int4 quant block: a weight is offset + step * q, for q from -8 to 7.
struct Int4Scale {
  Vec step, offset;

  Vec quantize(Vec x, Vec inverse) const {
    return round_nearest(clamp((x - offset) * inverse, -8, 7));
  }
};

// Searches for the scale with the least squared error. It tries steps a little wider and narrower
// than the block's range needs, and refits each by least squares to the integers that it chose.
// Input i of the block is at `x[i * kPanel]`.
Int4Scale search_int4_scale(const float* x) {
  Vec low = load(x), high = low, sum{};
  for (int i = 0; i < kQuantBlock; ++i) {
    const Vec v = load(x + i * kPanel);
    low = v < low ? v : low;
    high = max_skip_nan(v, high);
    sum += v;
  }
  const Vec mean = sum / kQuantBlock;
  Int4Scale best{Vec{}, mean};
  Vec best_gain{};
  constexpr float kStepsInRange[] = {14.5f, 15.0f, 15.4f, 15.8f, 16.3f};
  for (const float steps_in_range : kStepsInRange) {
    const Vec step = (high - low) / steps_in_range, inverse = reciprocal(step);
    const Vec offsets[] = {low + 8.0f * step, high - 7.0f * step};
    for (const Vec offset : offsets) {
      Vec q_sum{}, squares{}, products{};
      for (int i = 0; i < kQuantBlock; ++i) {
        const Vec v = load(x + i * kPanel), q = Int4Scale{step, offset}.quantize(v, inverse);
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

// quantize_int4 and quantize_int8 return the channels' scales.
Vec quantize_int4(const float* x, int blocks, LaneRange lanes, char* out, int channel,
                  Int4Scale* block_scales) {
  Vec channel_scale{};
  for (int b = 0; b < blocks; ++b) {
    block_scales[b] = search_int4_scale(x + b * kQuantBlock * kPanel);
    channel_scale = max_skip_nan(block_scales[b].step / 255.0f, channel_scale);
    channel_scale =
        max_skip_nan(magnitude(block_scales[b].offset) / (127 * kOffsetUnit), channel_scale);
  }
  for (int b = 0; b < blocks; ++b, out += block_bytes(4)) {
    const Vec step = round_nearest(clamp(block_scales[b].step * reciprocal(channel_scale), 1, 255));
    const Vec offset = round_nearest(
        clamp(block_scales[b].offset * reciprocal(channel_scale) / kOffsetUnit, -127, 127));
    const Int4Scale block_scale{step * channel_scale, offset * kOffsetUnit * channel_scale};
    const Vec inverse = reciprocal(block_scale.step);
    for (int word = 0; word < 4; ++word) {
      Bits nibbles{};
      for (int i = 0; i < 8; ++i, x += kPanel) {
        const Ints q = __builtin_convertvector(block_scale.quantize(load(x), inverse), Ints);
        nibbles |= (Bits)(q + 8) << (i % 4 * 8 + i / 4 * 4);
      }
      lanes.write(out + 4 * (word * kBlockN + channel), nibbles);
    }
    char* steps_and_offsets = out + 16 * kBlockN + channel;
    lanes.write(steps_and_offsets, low_bytes(__builtin_convertvector(step - 128.0f, Ints)));
    lanes.write(steps_and_offsets + kBlockN, low_bytes(__builtin_convertvector(offset, Ints)));
  }
  return channel_scale;
}

Vec quantize_int8(const float* x, int blocks, LaneRange lanes, char* out, int channel) {
  Vec absmax{};
  for (int i = 0; i < blocks * kQuantBlock; ++i) {
    absmax = max_skip_nan(magnitude(load(x + i * kPanel)), absmax);
  }
  const Vec channel_scale = absmax / 127.0f, inverse = reciprocal(channel_scale);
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
                                       : quantize_int4(x, blocks, lanes, out, channel,
                                                       reinterpret_cast<Int4Scale*>(scratch));
    // A non-finite weight makes its channel's scale NaN, so that it cannot go unnoticed.
    for (int i = 0; i < into.inputs; ++i) channel_scale += load(x + i * kPanel) * 0.0f;
    lanes.write(n_block + 4 * channel, channel_scale);
  }
}

}  // namespace
}  // namespace stoker
