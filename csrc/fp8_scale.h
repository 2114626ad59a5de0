// The scale of one token's key or value in an FP8 cache.
#pragma once

#include "scalar.h"

namespace stoker {
namespace {

// A power of two, stored as its biased exponent (E8M0), so that scaling rounds nothing.
struct Fp8Scale {
  static constexpr int kBias = 127;
  // Within these exponents, every scaled e4m3 value is a finite, normal bfloat16.
  static constexpr int kMinExponent = kBias - 117, kMaxExponent = kBias + 119;

  uint8_t exponent;

  // The scale that maps the largest magnitude of `x` into [128, 256), e4m3's highest full binade.
  static Fp8Scale of(const float* x, int count) {
    int largest = 0;
    for (int i = 0; i < count; ++i) {
      const int magnitude = bit_cast<int32_t>(x[i]) & 0x7FFFFFFF;
      largest = magnitude > largest ? magnitude : largest;
    }
    const int wanted = (largest >> 23) - 7;
    return {uint8_t(wanted < kMinExponent   ? kMinExponent
                    : wanted > kMaxExponent ? kMaxExponent
                                            : wanted)};
  }

  float value() const { return bit_cast<float>(exponent << 23); }
  float inverse() const { return bit_cast<float>((2 * kBias - exponent) << 23); }
  // Adding this to the bits of a normal bfloat16 multiplies it by the scale.
  int16_t bf16_offset() const { return (exponent - kBias) * 128; }
};

}  // namespace
}  // namespace stoker
