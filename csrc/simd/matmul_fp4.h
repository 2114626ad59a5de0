// Matmul with NVFP4 and MXFP4 weights. matmul_kernels.h describes the layout.
//
// Twice an E2M1 value is an integer from -12 to 12, so a group's product with int8 activations is
// exact, and groups are added in order. With float activations, each output is one chain of
// multiply-adds.
#pragma once

#include "matmul_float.h"
#include "matmul_int.h"

namespace stoker {
namespace {

constexpr int kE2m1Bias = 12;  // Makes twice an E2M1 value unsigned, as byte products need.

// Converts the E2M1 code in each byte to twice its value, plus kE2m1Bias.
INLINE Bits decode_e2m1(Bits codes) {
  if constexpr (kHasByteLookup) {
    static constexpr uint8_t values[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                           12, 11, 10, 9,  8,  6,  4,  0};
    return lookup_bytes(values, codes);
  }
  typedef int8_t Codes __attribute__((vector_size(4 * kLanes)));
  const Codes index = (Codes)codes & 7;
  const Codes magnitude = index + ((index > 4) & (index - 4)) + ((index == 7) & 2);
  const Codes negative = (Codes)codes > 7;
  return (Bits)((magnitude ^ negative) - negative + kE2m1Bias);
}

// What differs between the two formats.
template <Fp4 Format>
struct Fp4Format {
  static constexpr int groups = fp4_groups(Format);       // In a quant block.
  static constexpr int words = kQuantBlock / groups / 8;  // Of one output in a group.
  // The factor that is missing from a product of a doubled weight and `scales_at`.
  static constexpr float rescale = Format == Fp4::nvfp4 ? 128 : 0.5f;

  // One group's scales, for kLanes outputs. An e4m3 scale is shifted into a float16, which gives a
  // value 256 times too small. The least E8M0 scale, 2^-127, is read as 0.
  static INLINE Vec scales_at(const char* block, int group, int channel) {
    if constexpr (Format == Fp4::mxfp4) {
      return (Vec)((Bits)load_bytes(block + channel) << 23 & 0x7F800000);
    }
    typedef int16_t SignedHalves __attribute__((vector_size(2 * kLanes)));
    const auto both = load<Halves>(block + 2 * channel);
    const Halves halves = (Halves)((SignedHalves)(group ? both : both << 8) >> 1) & 0xBF80;
    return load_f16(&halves);
  }
};

// Quantizes one row of activations to ActivationBlocks, for FP4 weights.
template <Fp4 Format>
void quantize_for_fp4(const float* x, int count, float* row) {
  using F = Fp4Format<Format>;
  quantize_activations<4>(x, count, row);
  auto* block = reinterpret_cast<ActivationBlock*>(row);
  for (int first = 0; first < count; first += kQuantBlock, ++block) {
    block->scale *= F::rescale;
    const auto* bytes = reinterpret_cast<const int8_t*>(block->words[0]);
    for (int group = 0; group < F::groups; ++group) {
      // Each half of a 16-bit accumulator cancels its own bias, or it could overflow.
      int low = 0, high = 0;
      for (int word = 0; word < 2 * F::words; ++word, bytes += 4) {
        low -= kE2m1Bias * (bytes[0] + bytes[1]);
        high -= kE2m1Bias * (bytes[2] + bytes[3]);
      }
      block->initial[group] = kHasByteDot ? low + high : uint16_t(low) | uint32_t(high) << 16;
    }
  }
}

// The weight policy for FP4 weights and int8 activations.
template <Fp4 Format>
struct Fp4Weights : QuantBlockLoops<Fp4Weights<Format>> {
  using F = Fp4Format<Format>;
  static constexpr int header_bytes = global_scale_bytes(Format);
  static constexpr int step_bytes = F::groups * kBlockN + qweight_bytes(4);
  static constexpr int prefetches = 5;

  template <int R, int P, class Sum>
  static INLINE void multiply_block(const float* x, size_t stride, const char* block, int first,
                                    Prefetch& next, Sum sum_at) {
    constexpr int kVecs = P * kPanelVecs;
    const auto a = [&](int r) INLINE_LAMBDA {
      return reinterpret_cast<const ActivationBlock*>(x + r * stride);
    };
    const char* b = block + F::groups * kBlockN + 4 * first;
    next.fetch<P>();
    UNROLL for (int group = 0; group < F::groups; ++group) {
      Ints dots[R][kVecs];
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int v = 0; v < kVecs; ++v) dots[r][v] = Ints{} + a(r)->initial[group];
      }
      const auto add = [&](int word, int shift) INLINE_LAMBDA {
        Bits lanes[kVecs];
        UNROLL for (int v = 0; v < kVecs; ++v) {
          lanes[v] = decode_e2m1(load<Bits>(b + 4 * kLanes * v) >> shift & 0x0F0F0F0F);
        }
        UNROLL for (int r = 0; r < R; ++r) {
          const Ints inputs = Ints{} + a(r)->words[0][word];
          UNROLL for (int v = 0; v < kVecs; ++v) {
            dots[r][v] = add_small_products(lanes[v], inputs, dots[r][v]);
            keep_in_register(dots[r][v]);
          }
        }
        asm volatile("" ::: "memory");  // As in Tile::step.
      };
      _Pragma("GCC unroll 2") for (int i = 0; i < F::words; ++i, b += 4 * kBlockN) {
        next.fetch<P>();
        add(2 * (group * F::words + i), 0);
        add(2 * (group * F::words + i) + 1, 4);
      }
      UNROLL for (int v = 0; v < kVecs; ++v) {
        const Vec scale = F::scales_at(block, group, first + v * kLanes);
        UNROLL for (int r = 0; r < R; ++r) {
          const Vec dot = __builtin_convertvector(finish_small_products(dots[r][v]), Vec);
          sum_at(r, v) = mul_add(dot * scale, splat(a(r)->scale), sum_at(r, v));
        }
      }
    }
  }
};

// Converts one quant block to [kQuantBlock][kBlockN] floats, which are exact. They lack only the
// global scale.
template <Fp4 Format>
void widen_fp4_block(const char* block, float* to) {
  using F = Fp4Format<Format>;
  const char* qweight = block + F::groups * kBlockN;
  for (int word = 0; word < F::groups * F::words; ++word) {
    for (int channel = 0; channel < kBlockN; channel += kLanes) {
      const Vec scale = F::scales_at(block, word / F::words, channel) * F::rescale;
      const Bits packed = load<Bits>(qweight + 4 * (word * kBlockN + channel));
      UNROLL for (int i = 0; i < 8; ++i) {
        const Bits four = decode_e2m1(packed >> i / 4 * 4 & 0x0F0F0F0F);
        const Ints doubled = (Ints)(four >> i % 4 * 8 & 0xFF) - kE2m1Bias;
        store(to + (8 * word + i) * kBlockN + channel,
              __builtin_convertvector(doubled, Vec) * scale);
      }
    }
  }
}

// Matmul with float activations: each K slice is converted to floats, which every row tile reads.
template <Fp4 Format>
void matmul_fp4_weight_only(const MatmulArgs& args, int first_row, int rows, int n_block) {
  using W = Fp4Weights<Format>;
  using Floats = FloatWeights<Dtype::f32>;
  constexpr int kSliceInputs = kSliceBytes / 2 / Floats::step_bytes;
  alignas(64) float sums[kBlockM][kBlockN], wide[kSliceInputs][kBlockN];
  const char* header = n_block_at(args.weight, n_block);
  const char* block = header + W::header_bytes;
  const int tiles = ceil_div(rows, Floats::rows);
  for (int first = 0; first < args.weight.inputs; first += kSliceInputs) {
    const int count = min(kSliceInputs, args.weight.inputs - first);
    for (int at = 0; at < count; at += kQuantBlock, block += W::step_bytes) {
      widen_fp4_block<Format>(block, wide[at]);
    }
    const Prefetch next{block, ceil_div(W::step_bytes, kQuantBlock * kBlockN / kPanel)};
    for (int tile = 0; tile < tiles; ++tile) {
      const int row = tile_start(tile, tiles, rows);
      const float* a = args.x + (first_row + row) * args.x_stride + first;
      dispatch_rows<Floats::rows>(
          tile_start(tile + 1, tiles, rows) - row, [&](auto r) INLINE_LAMBDA {
            Floats::microkernel<r.value>(a, args.x_stride, reinterpret_cast<char*>(wide), count,
                                         first > 0, sums[row], next);
          });
    }
  }
  if (W::header_bytes) scale_channels(header, rows, sums);
  write_sums(args, first_row, rows, n_block, sums);
}

}  // namespace
}  // namespace stoker
