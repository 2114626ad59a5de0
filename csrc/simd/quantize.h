// Rounding weights to int8 or int4 as they are loaded. A lane is an output channel.
#pragma once

#include "integers.h"

namespace stoker {
namespace {

INLINE Vec clamp(Vec x, float low, float high) {
  const Vec raised = larger(x, splat(low));
  return raised < high ? raised : splat(high);
}

INLINE Vec size_of(Vec x) { return (Vec)((Bits)x & 0x7FFFFFFF); }
INLINE Vec reciprocal(Vec x) { return x > 1e-30f ? 1.0f / x : Vec{}; }

// The lanes of a vector that belong to the rows being filled.
struct Lanes {
  int first, last;

  template <class V>
  void write(char* to, V v) const {
    constexpr int width = sizeof(V) / kLanes;
    if (last - first == kLanes) return store(to, v);
    __builtin_memcpy(to + first * width, reinterpret_cast<char*>(&v) + first * width,
                     (last - first) * width);
  }
};

// Sixteen levels: offset + step * (-8 to 7).
struct Grid {
  Vec step, offset;

  Vec level(Vec x, Vec inverse) const { return nearest(clamp((x - offset) * inverse, -8, 7)); }
};

// Tries grids a little wider and narrower than the block's range, refits each to the levels that
// it chose by least squares, and keeps the best. Input i of the block is at `x[i * kPanel]`.
Grid search_grid(const float* x) {
  Vec low = load(x), high = low, sum{};
  for (int i = 0; i < kBlock; ++i) {
    const Vec v = load(x + i * kPanel);
    low = v < low ? v : low, high = larger(v, high), sum += v;
  }
  const Vec mean = sum / kBlock;
  Grid best{Vec{}, mean};
  Vec best_gain{};
  constexpr float kSpans[] = {14.5f, 15.0f, 15.4f, 15.8f, 16.3f};
  for (const float levels : kSpans) {
    const Vec step = (high - low) / levels, inverse = reciprocal(step);
    const Vec offsets[] = {low + 8.0f * step, high - 7.0f * step};
    for (const Vec offset : offsets) {
      Vec us{}, squares{}, products{};
      for (int i = 0; i < kBlock; ++i) {
        const Vec v = load(x + i * kPanel), u = Grid{step, offset}.level(v, inverse);
        us += u, squares = mul_add(u, u, squares), products = mul_add(u, v - mean, products);
      }
      const Vec fitted = products * reciprocal(squares - us * us / kBlock);
      const Vec gain = fitted * products;  // By how much it lowers the squared error.
      best.step = gain > best_gain ? fitted : best.step;
      best.offset = gain > best_gain ? mean - fitted * us / kBlock : best.offset;
      best_gain = larger(gain, best_gain);
    }
  }
  return best;
}

// Each of these returns the channels' scales.
Vec quantize_int4(const float* x, int blocks, Lanes lanes, char* out, int channel, Grid* grids) {
  Vec unit{};
  for (int b = 0; b < blocks; ++b) {
    grids[b] = search_grid(x + b * kBlock * kPanel);
    unit = larger(grids[b].step / 255.0f, unit);
    unit = larger(size_of(grids[b].offset) / (127 * kOffsetUnit), unit);
  }
  for (int b = 0; b < blocks; ++b, out += block_bytes(4)) {
    const Vec step = nearest(clamp(grids[b].step * reciprocal(unit), 1, 255));
    const Vec offset = nearest(clamp(grids[b].offset * reciprocal(unit) / kOffsetUnit, -127, 127));
    const Grid grid{step * unit, offset * kOffsetUnit * unit};
    const Vec inverse = reciprocal(grid.step);
    for (int word = 0; word < 4; ++word) {
      Bits nibbles{};
      for (int i = 0; i < 8; ++i, x += kPanel) {
        const Ints level = __builtin_convertvector(grid.level(load(x), inverse), Ints);
        nibbles |= (Bits)(level + 8) << (i % 4 * 8 + i / 4 * 4);
      }
      lanes.write(out + 4 * (word * kGroup + channel), nibbles);
    }
    char* extras = out + 16 * kGroup + channel;
    lanes.write(extras, low_bytes(__builtin_convertvector(step - 128.0f, Ints)));
    lanes.write(extras + kGroup, low_bytes(__builtin_convertvector(offset, Ints)));
  }
  return unit;
}

Vec quantize_int8(const float* x, int blocks, Lanes lanes, char* out, int channel) {
  Vec top{};
  for (int i = 0; i < blocks * kBlock; ++i) top = larger(size_of(load(x + i * kPanel)), top);
  const Vec unit = top / 127.0f, inverse = reciprocal(unit);
  for (int word = 0; word < blocks * kBlock / 4; ++word) {
    Bits bytes{};
    for (int i = 0; i < 4; ++i, x += kPanel) {
      const Vec level = nearest(clamp(load(x) * inverse, -127, 127));
      bytes |= (Bits)(__builtin_convertvector(level, Ints) + 128) << 8 * i;
    }
    lanes.write(out + 4 * (word * kGroup + channel), bytes);
  }
  return unit;
}

void quantize(const float* columns, int first, int count, const Matrix& into, float* scratch) {
  const int blocks = ceil_div(into.inputs, kBlock);
  char* group = group_at(into, first / kGroup);
  for (int row = first / kLanes * kLanes; row < first + count; row += kLanes) {
    const Lanes lanes{max(first - row, 0), min(first + count - row, kLanes)};
    const float* x = columns + row % kPanel;
    const int channel = row % kGroup;
    char* out = group + 4 * kGroup;
    Vec unit = into.bits == 8 ? quantize_int8(x, blocks, lanes, out, channel)
                              : quantize_int4(x, blocks, lanes, out, channel,
                                              reinterpret_cast<Grid*>(scratch));
    // A weight that is not finite must not pass for a sound one.
    for (int i = 0; i < into.inputs; ++i) unit += load(x + i * kPanel) * 0.0f;
    lanes.write(group + 4 * channel, unit);
  }
}

}  // namespace
}  // namespace stoker
