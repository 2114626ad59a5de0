// Matmul with pre-quantized weights that have a scale for each group of inputs (GPTQ, AWQ, FP8).
//
// Products with the unscaled weights are summed over a group, and the group's sum is then scaled
// and added to the output. Both sums are single chains, wherever slices and tiles cut them.
#pragma once

#include "policies.h"

namespace stoker {
namespace {

// FP8 is converted by shifting its bits into a float16, which keeps subnormals in place and gives a
// value this many times too small.
constexpr float kFp8Rescale = 256;

// Converts the first or the second FP8 weight of each of 2 * kLanes outputs.
INLINE void widen_fp8(const char* pairs, int which, Vec* to) {
  const auto both = load<UnsignedShorts>(pairs);
  const auto halves = (UnsignedShorts)((Shorts)(which ? both : both << 8) >> 1) & 0xBF80;
  to[0] = widen_f16<false>(halves);
  to[1] = widen_f16<true>(halves);
}

// The weight policy for FP8 with a single row tile. It converts in registers, since each weight is
// used only once.
struct Fp8Weights {
  static constexpr int kSums = kAccumulators * 2 / 3;  // Converting takes the other registers.
  static constexpr int rows = kSums / kPanelVecs < kFewRows ? kSums / kPanelVecs : kFewRows;
  static constexpr int step_bytes = 4 * kBlockN;
  static constexpr int a_words = 4;
  static constexpr int prefetches = 1;
  static constexpr int panels(int rows) { return panels_for(rows, kSums); }
  static int steps(int inputs) { return inputs / 4; }

  template <int R>
  static __attribute__((noinline)) void microkernel(const float* x, size_t stride,
                                                    const char* weights, int steps, bool accumulate,
                                                    float* sums, Prefetch next) {
    for (int first = 0; first < kBlockN; first += panels(R) * kPanel) {
      Tile<Dtype::f32, R, panels(R)> tile;
      tile.resume(sums + first, accumulate);
      const char* pairs = weights + 2 * first;
      for (int input = 0; input < 4 * steps; input += 4, pairs += 4 * kBlockN) {
        next.fetch<panels(R)>();
        UNROLL for (int i = 0; i < 4; ++i) {
          UNROLL for (int v = 0; v < tile.kVecs; v += 2) {
            Vec b[2];
            widen_fp8(pairs + i / 2 * 2 * kBlockN + 2 * kLanes * v, i % 2, b);
            UNROLL for (int r = 0; r < R; ++r) {
              const Vec a = splat(x[r * stride + input + i]);
              add_product(tile.sums[r][v], a, b[0]);
              add_product(tile.sums[r][v + 1], a, b[1]);
            }
          }
          forget_loads();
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
void widen_block(const PackedMatrix& m, const char* n_block, int block, char* out) {
  auto* to = reinterpret_cast<float*>(out);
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

// Converts one quant block to Unpacked<F>.
template <class F>
void unpack_stored_block(const PackedMatrix& m, const char* n_block, int block, char* out) {
  unpack_block<F>(n_block + qweight_offset(m, block), out);
}

// Scales a finished group's sums, and adds them to `sums`. `x` points to the group's first input.
template <class W, int R>
INLINE void accumulate_group(const QuantSpec spec, const char* header, const float* x,
                             size_t stride, int blocks, const float* group_sums, float* sums) {
  const bool needs_zero_correction = spec.has_zeros && !spec.weight_only;
  float totals[R] = {};
  for (int block = 0; needs_zero_correction && block < blocks; ++block) {
    UNROLL for (int r = 0; r < R; ++r) {
      totals[r] -=
          reinterpret_cast<const ActivationBlock*>(x + r * stride + block * W::a_words)->total;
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

// Multiplies one tile of rows by quant blocks [first, last) of an N block, a group at a time. If
// `converted` is set, it holds those blocks in the form that W reads.
template <class W, int R>
INLINE void multiply_groups(const MatmulArgs& args, const float* a, const char* n_block, int first,
                            int last, const char* converted, float* group_sums, float* sums,
                            Prefetch next) {
  const PackedMatrix& m = args.weight;
  const int blocks = ceil_div(m.inputs, kQuantBlock);
  const int blocks_per_group = m.spec.group_size / kQuantBlock;
  const int block_steps = W::steps(kQuantBlock), block_words = block_steps * W::a_words;
  for (int group = first / blocks_per_group; group * blocks_per_group < last; ++group) {
    const int begin = group * blocks_per_group, end = min(begin + blocks_per_group, blocks);
    const int from = max(begin, first), to = min(end, last);
    const char* header = n_block + header_offset(m, group);
    const char* b = converted
                        ? converted + (from - first) * block_steps * W::step_bytes
                        : header + header_bytes_of(m.spec) + (from - begin) * qweight_bytes(m.bits);
    const int steps = W::steps(min(to * kQuantBlock, m.inputs) - from * kQuantBlock);
    W::template microkernel<R>(a + from * block_words, args.x_stride, b, steps, from > begin,
                               group_sums, next);
    // Rounding the stride up must not add up over a long row.
    next.at += min(next.stride * steps * W::prefetches * kBlockN / kPanel,
                   (to - from) * qweight_bytes(m.bits) + header_bytes_of(m.spec));
    if (to < end) break;
    accumulate_group<W, R>(m.spec, header, a + begin * block_words, args.x_stride, end - begin,
                           group_sums, sums);
  }
}

// Loops over K slices and row tiles. With `Convert`, W reads what that makes of each slice. Reading
// several N blocks side by side, as the other formats do for a few rows, is slower here.
template <class W, auto... Convert>
void matmul_groups(const MatmulArgs& args, int first_row, int rows, int n_block) {
  constexpr int kStreamingPrefetchBytes = 2048;
  alignas(64) float sums[kBlockM][kBlockN], group_sums[kBlockM][kBlockN];
  alignas(64) char buffer[kSliceBytes];
  __builtin_memset(sums, 0, rows * sizeof sums[0]);

  const PackedMatrix& m = args.weight;
  const char* const data = n_block_at(m, n_block);
  const int blocks = ceil_div(m.inputs, kQuantBlock), tiles = ceil_div(rows, W::rows);
  const int block_bytes = W::steps(kQuantBlock) * W::step_bytes;
  const bool is_streaming = rows <= kStreamRows && !sizeof...(Convert);
  const int slice_blocks =
      is_streaming ? blocks : (tiles == 1 ? kSingleTileSliceBytes : kSliceBytes) / block_bytes;
  // As in `matmul_n_block`, the tiles divide the prefetching of the next slice among them.
  const int stored_bytes =
      qweight_bytes(m.bits) + header_bytes_of(m.spec) * kQuantBlock / m.spec.group_size;
  const int prefetches = W::steps(kQuantBlock) * W::prefetches * kBlockN / kPanel;
  const int prefetch_stride = ceil_div(stored_bytes, prefetches * tiles);

  for (int first = 0; first < blocks; first += slice_blocks) {
    const int last = min(first + slice_blocks, blocks);
    for (int at = first; at < last; ++at) {
      (Convert(m, data, at, buffer + (at - first) * block_bytes), ...);
    }
    const size_t ahead = is_streaming ? kStreamingPrefetchBytes : qweight_offset(m, last);
    Prefetch next{data + ahead, prefetch_stride};
    for (int tile = 0, row = 0, end; tile < tiles; ++tile, row = end) {
      end = tile_end<W::rows>(tile, tiles, rows);
      const float* a = args.x + (first_row + row) * args.x_stride;
      dispatch_rows<W::rows>(end - row, [&](auto r) INLINE_LAMBDA {
        multiply_groups<W, r.value>(args, a, data, first, last,
                                    sizeof...(Convert) ? buffer : nullptr, group_sums[row],
                                    sums[row], next);
      });
      next.at += prefetch_stride * (last - first) * prefetches;
    }
  }
  write_sums(args, first_row, rows, n_block, sums, nullptr);
}

template <class F>
auto integer_groups_kernel(int rows) {
  if constexpr (F::is_wide) {
    return matmul_groups<IntegerWeights<F>>;
  } else if (rows <= FewRowWeights<F>::rows) {
    return matmul_groups<FewRowWeights<F>>;
  } else if constexpr (F::decode_registers == 0) {
    return matmul_groups<ManyRowWeights<Unpacked<F>>>;
  } else {
    return matmul_groups<ManyRowWeights<Unpacked<F>>, unpack_stored_block<F>>;
  }
}

void matmul_groupwise(const MatmulArgs& args, int first_row, int rows, int n_block) {
  const PackedMatrix& m = args.weight;
  const auto kernel = m.spec.fp8 && rows <= Fp8Weights::rows ? matmul_groups<Fp8Weights>
                      : m.spec.weight_only ? matmul_groups<FloatWeights<Dtype::f32>, widen_block>
                      : m.bits == 8        ? integer_groups_kernel<StoredInt8Blocks>(rows)
                                           : integer_groups_kernel<Int4Blocks>(rows);
  kernel(args, first_row, rows, n_block);
}

}  // namespace
}  // namespace stoker
