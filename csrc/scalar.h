// Scalar conversions between float32 and the storage types.
#pragma once

#include "kernels.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace stoker {
namespace {

template <class To, class From>
inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

constexpr float kInfinity = __builtin_inff();

// The storage type of D, and its conversions. `from_float` rounds to nearest, ties to even.
template <Dtype D>
struct Scalar;

template <>
struct Scalar<Dtype::f32> {
  using Stored = float;
  static float to_float(float x) { return x; }
  static float from_float(float x) { return x; }
};

template <>
struct Scalar<Dtype::bf16> {
  using Stored = uint16_t;
  static float to_float(uint16_t x) { return bit_cast<float>(uint32_t{x} << 16); }
  static uint16_t from_float(float x) {
    const auto bits = bit_cast<uint32_t>(x);
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};

template <>
struct Scalar<Dtype::f16> {
  using Stored = uint16_t;
#ifdef __F16C__
  static float to_float(uint16_t x) { return _cvtsh_ss(x); }
  static uint16_t from_float(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
#else
  static float to_float(uint16_t x) {
    const uint32_t shifted = uint32_t{x & 0x7FFFu} << 13;
    const float magnitude = shifted >= 0x7C00u << 13 ? bit_cast<float>(shifted | 0x7F800000)
                                                     : bit_cast<float>(shifted) * 0x1p112f;
    return x & 0x8000 ? -magnitude : magnitude;
  }
  static uint16_t from_float(float x) {
    const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000;
    const float magnitude = __builtin_fabsf(x);
    if (x != x) return 0x7E00;
    if (magnitude >= 65520.0f) return sign | 0x7C00;
    // Floats just above 0.5 are spaced like subnormal halves, so the addition rounds.
    if (magnitude < 0x1p-14f) return sign | (bit_cast<uint32_t>(magnitude + 0.5f) - 0x3F000000);
    const uint32_t bits = bit_cast<uint32_t>(magnitude) - (112u << 23);
    return sign | (bits + 0xFFF + (bits >> 13 & 1)) >> 13;
  }
#endif
};

template <>
struct Scalar<Dtype::e4m3> {
  using Stored = uint8_t;
  static float to_float(uint8_t x) {
    const int magnitude = x & 0x7F;
    const float value =
        magnitude < 8 ? magnitude * 0x1p-9f : bit_cast<float>((magnitude << 20) + (120 << 23));
    return magnitude == 0x7F ? __builtin_nanf("") : x & 0x80 ? -value : value;
  }
  // Finite values saturate.
  static uint8_t from_float(float x) {
    const uint32_t sign = bit_cast<uint32_t>(x) >> 24 & 0x80;
    const float magnitude = __builtin_fabsf(x);
    if (!(magnitude < kInfinity)) return 0x7F;
    if (magnitude >= 448) return sign | 0x7E;
    if (magnitude < 0x1p-6f) return sign | (bit_cast<uint32_t>(magnitude + 0x1p14f) & 0xF);
    const uint32_t bits = bit_cast<uint32_t>(magnitude) - (120u << 23);
    return sign | (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20;
  }
};

template <auto V>
struct Constant {
  static constexpr auto value = V;
};

// Calls `body` with a weight dtype as a compile-time constant.
template <class Body>
inline void dispatch_dtype(Dtype type, Body&& body) {
  switch (type) {
    case Dtype::f32:
      return body(Constant<Dtype::f32>{});
    case Dtype::bf16:
      return body(Constant<Dtype::bf16>{});
    case Dtype::f16:
      return body(Constant<Dtype::f16>{});
    case Dtype::e4m3:
      __builtin_trap();
  }
}

}  // namespace
}  // namespace stoker
