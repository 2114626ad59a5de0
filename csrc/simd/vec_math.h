// Elementary functions of vectors. Each is within a few units in the last place over all floats,
// and treats infinities and NaN as the C library does.
#pragma once

#include "vec.h"

namespace stoker {
namespace {

constexpr uint32_t kSignBit = 0x80000000;
// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0x1.62ep-1f, kLn2Low = 3.194618495e-5f;

INLINE Vec abs(Vec x) { return (Vec)((Bits)x & ~kSignBit); }
// `magnitude`, which must not be negative, with the sign of `x`.
INLINE Vec with_sign_of(Vec x, Vec magnitude) {
  return (Vec)((Bits)magnitude | ((Bits)x & kSignBit));
}

// In the next four, a NaN stays NaN.
INLINE Vec at_most(Vec x, float limit) { return x > limit ? splat(limit) : x; }
INLINE Vec at_least(Vec x, float limit) { return x < limit ? splat(limit) : x; }
INLINE Vec max_keep_nan(Vec a, Vec b) { return ((a > b) | (a != a)) ? a : b; }
INLINE Vec min_keep_nan(Vec a, Vec b) { return ((a < b) | (a != a)) ? a : b; }

template <int Terms>
INLINE Vec polynomial(Vec x, const float (&coefficients)[Terms]) {
  const Vec one[] = {x};
  Vec sum[1];
  polynomial_each(one, coefficients, sum);
  return sum[0];
}

INLINE Vec floor(Vec x) {
  const Vec nearest = with_sign_of(x, abs(x) + 0x1p23f - 0x1p23f);
  return abs(x) < 0x1p23f ? (nearest > x ? nearest - 1.0f : nearest) : x;
}

INLINE Vec sqrt(Vec x) {
  Vec root;
  UNROLL for (int i = 0; i < kLanes; ++i) root[i] = __builtin_sqrtf(x[i]);
  return root;
}

INLINE Vec power_of_two(Ints exponent) { return (Vec)((Bits)(exponent + 127) << 23); }

// e^x as 2^exponent * (1 + fraction).
struct ExpParts {
  Ints exponent;
  Vec fraction;
};

INLINE ExpParts split_exp(Vec x) {
  // Leaves the nearest integer in the low bits.
  const Vec shifted = mul_add(x, splat(kLog2e), splat(0x1.8p23f));
  const Vec n = shifted - 0x1.8p23f;
  const Vec r = mul_add(n, splat(-kLn2Low), mul_add(n, splat(-kLn2High), x));
  constexpr float kTaylor[] = {1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040};
  return {(Ints)((Bits)shifted - (Bits)splat(0x1.8p23f)),
          mul_add(r * r, polynomial(r, kTaylor), r)};
}

INLINE Vec exp(Vec x) {
  const auto [exponent, fraction] = split_exp(at_most(at_least(x, -104), 89));
  // With two factors, the result can be subnormal or overflow while each factor is normal.
  const Ints half = exponent >> 1;
  return (1.0f + fraction) * power_of_two(half) * power_of_two(exponent - half);
}

INLINE Vec log(Vec x) {
  const Ints is_subnormal = x < 0x1p-126f;
  const Bits bits = (Bits)(is_subnormal ? x * 0x1p23f : x);
  // x = 2^n * m, with m between sqrt(1/2) and sqrt(2).
  const Ints exponent = (Ints)(bits - bit_cast<uint32_t>(0.70710678f)) >> 23;
  const Vec m = (Vec)(bits - ((Bits)exponent << 23));
  const Vec n = __builtin_convertvector(exponent - (is_subnormal & 23), Vec);
  // log(m) = 2 atanh(s).
  const Vec s = (m - 1.0f) / (m + 1.0f), square = s * s;
  constexpr float kTaylor[] = {2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9};
  const Vec low_terms = mul_add(s * square, polynomial(square, kTaylor), n * kLn2Low);
  const Vec result = mul_add(n, splat(kLn2High), mul_add(s, splat(2), low_terms));
  const Vec if_not_positive = x == 0.0f ? splat(-kInfinity) : splat(__builtin_nanf(""));
  return x > 0.0f ? (x < kInfinity ? result : x) : if_not_positive;
}

INLINE Vec tanh(Vec x) {
  const auto [exponent, fraction] = split_exp(2.0f * at_most(abs(x), 10));
  const Vec power = power_of_two(exponent);
  const Vec expm1 = mul_add(power, fraction, power - 1.0f);
  return with_sign_of(x, expm1 / (expm1 + 2.0f));
}

INLINE Vec sigmoid(Vec x) {
  const Vec small = exp(-abs(x));
  return (x < 0.0f ? small : splat(1)) / (1.0f + small);
}

INLINE Vec softplus(Vec x) {
  const Vec small = exp(-abs(x)), sum = 1.0f + small;
  // The second term restores what rounding the sum lost.
  const Vec log1p = log(sum) + (small - (sum - 1.0f)) / sum;
  return at_least(x, 0) + log1p;
}

INLINE Vec erf(Vec x) {
  // Minimax fits: of erf(a) / a - 1 in a^2 up to 1, and of log(erfc(a)) in a - 1 from 1 to 4.
  constexpr float kNearZero[] = {1.283791661e-1f,  -3.761262596e-1f, 1.128358543e-1f,
                                 -2.685381100e-2f, 5.188325420e-3f,  -8.010171005e-4f,
                                 7.853773423e-5f};
  constexpr float kLogErfc[] = {-1.849605560f,    -2.638966084f,   -8.431273699e-1f,
                                -4.145926610e-2f, 9.811789729e-3f, -1.761352876e-3f,
                                1.669008489e-4f};
  const Vec a = at_most(abs(x), 4);
  const Vec near_zero = mul_add(a, polynomial(a * a, kNearZero), a);
  const Vec near_one = 1.0f - exp(polynomial(a - 1.0f, kLogErfc));
  return with_sign_of(x, a < 1.0f ? near_zero : near_one);
}

}  // namespace
}  // namespace stoker
