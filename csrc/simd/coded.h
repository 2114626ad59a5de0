// Products with the levels and scales of a checkpoint that came quantized.
//
// Levels are summed over a span, and the span's sum is then scaled and added to the output's. Both
// are single chains, wherever slices and tiles cut them.
#pragma once

#include "floats.h"
#include "integers.h"

namespace stoker {
namespace {

// Moved into a float16, with its subnormals still in place, an FP8 is this many times too small.
constexpr float kFp8Gain = 256;

// The first or the second FP8 of 2 * kLanes outputs.
INLINE void widen_fp8(const char* pairs, int which, Vec* to) {
  const auto both = load<UnsignedShorts>(pairs);
  const auto halves = (UnsignedShorts)((Shorts)(which ? both : both << 8) >> 1) & 0xBF80;
  to[0] = load_f16(&halves);
  to[1] = load_f16(reinterpret_cast<const char*>(&halves) + 2 * kLanes);
}

// For a lone tile, which would use each widened weight only once.
struct Fp8Weights {
  static constexpr int rows = kRows;
  static constexpr int left_words = 4;
  static constexpr int fetches = 1;
  static constexpr int panels(int rows) { return panels_for(rows); }
  static constexpr bool one_pass(int rows) { return panels(rows) * kPanel == kGroup; }
  static int steps(int inputs) { return inputs / 4; }

  template <int R>
  static __attribute__((noinline)) void slice(const float* x, size_t stride, const char* weights,
                                              int steps, bool resume, float* sums, Prefetch next) {
    for (int first = 0; first < kGroup; first += panels(R) * kPanel) {
      Tile<Dtype::f32, R, panels(R)> tile;
      resume ? tile.read(sums + first, kGroup) : tile.clear();
      const char* pairs = weights + 2 * first;
      for (int input = 0; input < 4 * steps; input += 4, pairs += 4 * kGroup) {
        next.fetch<panels(R)>();
        UNROLL for (int i = 0; i < 4; ++i) {
          UNROLL for (int v = 0; v < tile.kVecs; v += 2) {
            Vec right[2];
            widen_fp8(pairs + i / 2 * 2 * kGroup + 2 * kLanes * v, i % 2, right);
            UNROLL for (int r = 0; r < R; ++r) {
              const Vec left = splat(x[r * stride + input + i]);
              tile.sums[r][v] = mul_add(left, right[0], tile.sums[r][v]);
              tile.sums[r][v + 1] = mul_add(left, right[1], tile.sums[r][v + 1]);
            }
          }
          asm volatile("" ::: "memory");  // As in Tile::step.
        }
      }
      tile.write(sums + first, kGroup);
    }
  }
};

INLINE Vec zeros_at(const Coding& coding, const char* head, int channel) {
  return __builtin_convertvector(load_bytes(head + scale_bytes(coding) + channel), Vec);
}

INLINE Vec scales_at(const Coding& coding, const char* head, int channel) {
  if (coding.shared) return splat(load<float>(head + 4 * (channel / kPanel)));
  if (coding.scales == Dtype::f32) return load(head + 4 * channel);
  if (coding.scales == Dtype::f16) return load_f16(head + 2 * channel);
  return first_half(load_halves(head + 2 * channel));
}

// A block's levels, less their zeros, as [kBlock][kGroup] floats.
void widen_block(const Matrix& m, const char* group, int block, float* to) {
  const char* levels = group + levels_offset(m, block);
  if (m.coding.fp8) {
    for (int pair = 0; pair < kBlock / 2; ++pair, levels += 2 * kGroup, to += 2 * kGroup) {
      UNROLL for (int at = 0; at < 2 * kGroup; at += 2 * kLanes) {
        Vec wide[2];
        widen_fp8(levels + 2 * (at % kGroup), at / kGroup, wide);
        store(to + at, wide[0]);
        store(to + at + kLanes, wide[1]);
      }
    }
    return;
  }
  const char* head = group + head_offset(m, block * kBlock / m.coding.span);
  const int bits = m.bits, in_word = 32 / bits;
  for (int channel = 0; channel < kGroup; channel += kLanes) {
    Vec zero = splat(1 << (bits - 1));
    if (m.coding.zeros) zero += zeros_at(m.coding, head, channel);
    for (int word = 0; word < bits; ++word) {
      const Bits packed = load<Bits>(levels + 4 * (word * kGroup + channel));
      for (int i = 0; i < in_word; ++i) {
        const Ints level = (Ints)(packed >> (i % 4 * 8 + i / 4 * 4) & ((1u << bits) - 1));
        store(to + (word * in_word + i) * kGroup + channel,
              __builtin_convertvector(level, Vec) - zero);
      }
    }
  }
}

// Adds a finished span to the sums. `x` is at the span's first input.
template <int R>
INLINE void add_span(const Coding coding, const char* head, const float* x, size_t stride,
                     int blocks, const float* span, float* sums) {
  const bool shifted = coding.zeros && !coding.exact;
  float totals[R] = {};
  for (int block = 0; shifted && block < blocks; ++block) {
    UNROLL for (int r = 0; r < R; ++r) {
      totals[r] -= reinterpret_cast<const LeftBlock*>(x + r * stride)[block].total;
    }
  }
  for (int channel = 0; channel < kGroup; channel += kLanes) {
    const Vec scale = scales_at(coding, head, channel) * (coding.fp8 ? kFp8Gain : 1);
    const Vec zero = shifted ? zeros_at(coding, head, channel) : Vec{};
    UNROLL for (int r = 0; r < R; ++r) {
      const int at = r * kGroup + channel;
      const Vec levels = mul_add(zero, splat(totals[r]), load(span + at));
      store(sums + at, mul_add(levels, scale, load(sums + at)));
    }
  }
}

// With `Widen`, each slice becomes floats first, and W multiplies by those.
template <class W, bool Widen = false>
void multiply_spans(const Matmul& job, int first_row, int rows, int group) {
  constexpr int kWideBlocks = kSliceBytes / (4 * kBlock * kGroup);
  alignas(64) float sums[kMatmulRows][kGroup], spans[kMatmulRows][kGroup];
  alignas(64) float wide[Widen ? kWideBlocks : 1][kBlock * kGroup];
  __builtin_memset(sums, 0, rows * sizeof sums[0]);

  const Matrix& m = job.weight;
  const char* const data = group_at(m, group);
  const int blocks = ceil_div(m.inputs, kBlock), span_blocks = m.coding.span / kBlock;
  const int tiles = ceil_div(rows, W::rows), block_words = W::steps(kBlock) * W::left_words;
  const bool streaming = !Widen && tiles == 1 && W::one_pass(rows);
  const int slice = Widen ? kWideBlocks : streaming ? blocks : kSliceBytes / level_bytes(m.bits);
  // As in `multiply`, the tiles share out the fetching of the next slice.
  const int bytes = level_bytes(m.bits) + head_bytes(m.coding) / span_blocks;
  const int ahead = streaming ? kStreamAhead : slice * bytes;
  const int fetches = W::steps(kBlock) * W::fetches * kGroup / kPanel;
  const int share = ceil_div(bytes, fetches * tiles);

  for (int first = 0; first < blocks; first += slice) {
    const int last = min(first + slice, blocks), first_span = first / span_blocks;
    for (int at = first; Widen && at < last; ++at) widen_block(m, data, at, wide[at - first]);
    for (int tile = 0; tile < tiles; ++tile) {
      const int row = tile_start(tile, tiles, rows);
      const float* left = job.x + (first_row + row) * job.x_stride;
      with_rows<W::rows>(tile_start(tile + 1, tiles, rows) - row, [&](auto r) INLINED {
        for (int span = first_span; span * span_blocks < last; ++span) {
          const int begin = span * span_blocks, end = min(begin + span_blocks, blocks);
          const int from = max(begin, first), to = min(end, last);
          const char* head = data + head_offset(m, span);
          const char* levels =
              head + head_bytes(m.coding) + size_t(from - begin) * level_bytes(m.bits);
          const Prefetch next{levels + ahead + tile * share * (to - from) * fetches, share};
          W::template slice<r.value>(left + from * block_words, job.x_stride,
                                     Widen ? reinterpret_cast<char*>(wide[from - first]) : levels,
                                     W::steps(min(to * kBlock, m.inputs) - from * kBlock),
                                     from > begin, spans[row], next);
          if (to < end) break;
          add_span<r.value>(m.coding, head, left + begin * block_words, job.x_stride, end - begin,
                            spans[row], sums[row]);
        }
      });
    }
  }
  write_sums(job, first_row, rows, group, sums);
}

void multiply_coded(const Matmul& job, int first_row, int rows, int group) {
  const Matrix& m = job.weight;
  const auto multiply = m.coding.fp8 && rows <= kRows ? multiply_spans<Fp8Weights>
                        : m.coding.exact ? multiply_spans<FloatWeights<Dtype::f32>, true>
                        : m.bits == 8    ? multiply_spans<IntegerWeights<8>>
                                         : multiply_spans<IntegerWeights<4, false>>;
  multiply(job, first_row, rows, group);
}

}  // namespace
}  // namespace stoker
