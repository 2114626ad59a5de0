// Matmul with pre-quantized weights that have a scale for each group of inputs (GPTQ, AWQ, FP8).
//
// Products with the unscaled weights are summed over a group, and the group's sum is then scaled
// and added to the output. Both sums are single chains, wherever slices and tiles cut them.
#pragma once

#include "matmul_float.h"
#include "matmul_int.h"

namespace stoker {
namespace {

// FP8 is converted by shifting its bits into a float16, which keeps subnormals in place and gives a
// value this many times too small.
constexpr float kFp8Rescale = 256;

// Converts the first or the second FP8 weight of each of 2 * kLanes outputs.
INLINE void widen_fp8(const char* pairs, int which, Vec* to) {
  const auto both = load<UnsignedShorts>(pairs);
  const auto halves = (UnsignedShorts)((Shorts)(which ? both : both << 8) >> 1) & 0xBF80;
  to[0] = load_f16(&halves);
  to[1] = load_f16(reinterpret_cast<const char*>(&halves) + 2 * kLanes);
}

// The weight policy for FP8 with a single row tile. It converts in registers, since each weight is
// used only once.
struct Fp8Weights {
  static constexpr int rows = kTileRows;
  static constexpr int a_words = 4;
  static constexpr int prefetches = 1;
  static constexpr int panels(int rows) { return panels_for(rows); }
  static constexpr bool is_single_pass(int rows) { return panels(rows) * kPanel == kBlockN; }
  static int steps(int inputs) { return inputs / 4; }

  template <int R>
  static __attribute__((noinline)) void microkernel(const float* x, size_t stride,
                                                    const char* weights, int steps, bool accumulate,
                                                    float* sums, Prefetch next) {
    for (int first = 0; first < kBlockN; first += panels(R) * kPanel) {
      Tile<Dtype::f32, R, panels(R)> tile;
      if (accumulate) {
        tile.read(sums + first, kBlockN);
      } else {
        tile.clear();
      }
      const char* pairs = weights + 2 * first;
      for (int input = 0; input < 4 * steps; input += 4, pairs += 4 * kBlockN) {
        next.fetch<panels(R)>();
        UNROLL for (int i = 0; i < 4; ++i) {
          UNROLL for (int v = 0; v < tile.kVecs; v += 2) {
            Vec b[2];
            widen_fp8(pairs + i / 2 * 2 * kBlockN + 2 * kLanes * v, i % 2, b);
            UNROLL for (int r = 0; r < R; ++r) {
              const Vec a = splat(x[r * stride + input + i]);
              tile.sums[r][v] = mul_add(a, b[0], tile.sums[r][v]);
              tile.sums[r][v + 1] = mul_add(a, b[1], tile.sums[r][v + 1]);
            }
          }
          asm volatile("" ::: "memory");  // As in Tile::step.
        }
      }
      tile.write(sums + first, kBlockN);
    }
  }
};

INLINE Vec zeros_at(const QuantSpec& spec, const char* header, int channel) {
  return __builtin_convertvector(load_bytes(header + scale_bytes(spec) + channel), Vec);
}

INLINE Vec scales_at(const QuantSpec& spec, const char* header, int channel) {
  if (spec.panel_scales) return splat(load<float>(header + 4 * (channel / kPanel)));
  if (spec.scale_dtype == Dtype::f32) return load(header + 4 * channel);
  if (spec.scale_dtype == Dtype::f16) return load_f16(header + 2 * channel);
  return even_bf16(load_halves(header + 2 * channel));
}

// Converts one quant block to [kQuantBlock][kBlockN] floats, with the zero points subtracted.
void widen_block(const PackedMatrix& m, const char* n_block, int block, float* to) {
  const char* qweight = n_block + qweight_offset(m, block);
  if (m.spec.fp8) {
    for (int pair = 0; pair < kQuantBlock / 2; ++pair, qweight += 2 * kBlockN, to += 2 * kBlockN) {
      UNROLL for (int at = 0; at < 2 * kBlockN; at += 2 * kLanes) {
        Vec wide[2];
        widen_fp8(qweight + 2 * (at % kBlockN), at / kBlockN, wide);
        store(to + at, wide[0]);
        store(to + at + kLanes, wide[1]);
      }
    }
    return;
  }
  const char* header = n_block + header_offset(m, block * kQuantBlock / m.spec.group_size);
  const int bits = m.bits, inputs_per_word = 32 / bits;
  for (int channel = 0; channel < kBlockN; channel += kLanes) {
    Vec zero = splat(1 << (bits - 1));
    if (m.spec.has_zeros) zero += zeros_at(m.spec, header, channel);
    for (int word = 0; word < bits; ++word) {
      const Bits packed = load<Bits>(qweight + 4 * (word * kBlockN + channel));
      for (int i = 0; i < inputs_per_word; ++i) {
        const Ints q = (Ints)(packed >> (i % 4 * 8 + i / 4 * 4) & ((1u << bits) - 1));
        store(to + (word * inputs_per_word + i) * kBlockN + channel,
              __builtin_convertvector(q, Vec) - zero);
      }
    }
  }
}

// Scales a finished group's sums, and adds them to `sums`. `x` points to the group's first input.
template <int R>
INLINE void accumulate_group(const QuantSpec spec, const char* header, const float* x,
                             size_t stride, int blocks, const float* group_sums, float* sums) {
  const bool needs_zero_correction = spec.has_zeros && !spec.weight_only;
  float totals[R] = {};
  for (int block = 0; needs_zero_correction && block < blocks; ++block) {
    UNROLL for (int r = 0; r < R; ++r) {
      totals[r] -= reinterpret_cast<const ActivationBlock*>(x + r * stride)[block].total;
    }
  }
  for (int channel = 0; channel < kBlockN; channel += kLanes) {
    const Vec scale = scales_at(spec, header, channel) * (spec.fp8 ? kFp8Rescale : 1);
    const Vec zero = needs_zero_correction ? zeros_at(spec, header, channel) : Vec{};
    UNROLL for (int r = 0; r < R; ++r) {
      const int at = r * kBlockN + channel;
      const Vec unscaled = mul_add(zero, splat(totals[r]), load(group_sums + at));
      store(sums + at, mul_add(unscaled, scale, load(sums + at)));
    }
  }
}

// Loops over K slices, row tiles and groups. With `Widen`, each slice is first converted to floats,
// and W multiplies by those.
template <class W, bool Widen = false>
void matmul_groups(const MatmulArgs& args, int first_row, int rows, int n_block) {
  constexpr int kWideBlocks = kSliceBytes / (4 * kQuantBlock * kBlockN);
  alignas(64) float sums[kBlockM][kBlockN], group_sums[kBlockM][kBlockN];
  alignas(64) float wide[Widen ? kWideBlocks : 1][kQuantBlock * kBlockN];
  __builtin_memset(sums, 0, rows * sizeof sums[0]);

  const PackedMatrix& m = args.weight;
  const char* const data = n_block_at(m, n_block);
  const int blocks = ceil_div(m.inputs, kQuantBlock);
  const int blocks_per_group = m.spec.group_size / kQuantBlock;
  const int tiles = ceil_div(rows, W::rows);
  const int block_words = W::steps(kQuantBlock) * W::a_words;
  const bool streaming = !Widen && tiles == 1 && W::is_single_pass(rows);
  const int slice_blocks = Widen       ? kWideBlocks
                           : streaming ? blocks
                                       : kSliceBytes / qweight_bytes(m.bits);
  // As in `matmul_n_block`, the tiles divide the prefetching of the next slice among them.
  const int bytes = qweight_bytes(m.bits) + header_bytes_of(m.spec) / blocks_per_group;
  const int ahead = streaming ? kPrefetchBytes : slice_blocks * bytes;
  const int prefetches = W::steps(kQuantBlock) * W::prefetches * kBlockN / kPanel;
  const int prefetch_stride = ceil_div(bytes, prefetches * tiles);

  for (int first = 0; first < blocks; first += slice_blocks) {
    const int last = min(first + slice_blocks, blocks), first_group = first / blocks_per_group;
    for (int at = first; Widen && at < last; ++at) widen_block(m, data, at, wide[at - first]);
    for (int tile = 0; tile < tiles; ++tile) {
      const int row = tile_start(tile, tiles, rows);
      const float* a = args.x + (first_row + row) * args.x_stride;
      dispatch_rows<W::rows>(tile_start(tile + 1, tiles, rows) - row, [&](auto r) INLINE_LAMBDA {
        for (int group = first_group; group * blocks_per_group < last; ++group) {
          const int begin = group * blocks_per_group, end = min(begin + blocks_per_group, blocks);
          const int from = max(begin, first), to = min(end, last);
          const char* header = data + header_offset(m, group);
          const char* qweight =
              header + header_bytes_of(m.spec) + size_t(from - begin) * qweight_bytes(m.bits);
          const Prefetch next{qweight + ahead + tile * prefetch_stride * (to - from) * prefetches,
                              prefetch_stride};
          W::template microkernel<r.value>(
              a + from * block_words, args.x_stride,
              Widen ? reinterpret_cast<char*>(wide[from - first]) : qweight,
              W::steps(min(to * kQuantBlock, m.inputs) - from * kQuantBlock), from > begin,
              group_sums[row], next);
          if (to < end) break;
          accumulate_group<r.value>(m.spec, header, a + begin * block_words, args.x_stride,
                                    end - begin, group_sums[row], sums[row]);
        }
      });
    }
  }
  write_sums(args, first_row, rows, n_block, sums);
}

void matmul_groupwise(const MatmulArgs& args, int first_row, int rows, int n_block) {
  const PackedMatrix& m = args.weight;
  const auto kernel = m.spec.fp8 && rows <= kTileRows ? matmul_groups<Fp8Weights>
                      : m.spec.weight_only ? matmul_groups<FloatWeights<Dtype::f32>, true>
                      : m.bits == 8        ? matmul_groups<IntegerWeights<8>>
                                           : matmul_groups<IntegerWeights<4, false>>;
  kernel(args, first_row, rows, n_block);
}

}  // namespace
}  // namespace stoker
