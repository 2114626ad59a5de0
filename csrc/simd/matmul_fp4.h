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

// The block format of FP4 weights. A block starts with its scales.
template <Fp4 Format>
struct Fp4Blocks : BlockFormat<4> {
  static constexpr int bias = kE2m1Bias;
  static constexpr int groups = fp4_groups(Format);
  static constexpr int header_bytes = global_scale_bytes(Format);
  static constexpr int step_bytes = groups * kBlockN + qweight_bytes(4);
  static constexpr bool has_scales = true;
  // The factor that is missing from a product of a doubled weight and `scale`.
  static constexpr float rescale = Format == Fp4::nvfp4 ? 128 : 0.5f;
  static constexpr int decode_registers = 2;

  static INLINE Bits word(const char* block, int index, int channel) {
    return decode_e2m1(nibbles(block + groups * kBlockN, index, channel));
  }
  // An e4m3 scale is shifted into a float16, which gives a value 256 times too small. The least
  // E8M0 scale, 2^-127, is read as 0.
  static INLINE Vec scale(const char* block, int group, int channel) {
    if constexpr (Format == Fp4::mxfp4) {
      return (Vec)((Bits)load_bytes(block + channel) << 23 & 0x7F800000);
    }
    typedef int16_t SignedHalves __attribute__((vector_size(2 * kLanes)));
    const auto both = load<Halves>(block + 2 * channel);
    const Halves halves = (Halves)((SignedHalves)(group ? both : both << 8) >> 1) & 0xBF80;
    return load_f16(&halves);
  }
};

// Converts one quant block to [kQuantBlock][kBlockN] floats, which are exact. They lack only the
// global scale.
template <Fp4 Format>
void widen_fp4_block(const char* block, float* to) {
  using F = Fp4Blocks<Format>;
  for (int channel = 0; channel < kBlockN; channel += kLanes) {
    UNROLL for (int index = 0; index < kBlockWords; ++index) {
      const Vec scale = F::scale(block, index * F::groups / kBlockWords, channel) * F::rescale;
      const Bits four = F::word(block, index, channel);
      UNROLL for (int i = 0; i < 4; ++i) {
        const Ints doubled = (Ints)(four >> 8 * i & 0xFF) - kE2m1Bias;
        store(to + (4 * index + i) * kBlockN + channel,
              __builtin_convertvector(doubled, Vec) * scale);
      }
    }
  }
}

// Matmul with float activations: each K slice is converted to floats, which every row tile reads.
template <Fp4 Format>
void matmul_fp4_weight_only(const MatmulArgs& args, int first_row, int rows, int n_block) {
  using W = Fp4Blocks<Format>;
  using Floats = FloatWeights<Dtype::f32>;
  constexpr int kSliceInputs = kSliceBytes / Floats::step_bytes;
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
  write_sums(args, first_row, rows, n_block, sums, W::header_bytes ? header : nullptr);
}

}  // namespace
}  // namespace stoker
