// A thin vector type over the compiler's own. All that differs between instruction sets is here.
//
// Code in this folder has internal linkage and uses no standard library templates: the linker
// keeps one copy of a template, and it might be the one with instructions that the machine lacks.
#pragma once

#include "../scalar.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 24")

namespace stoker {
namespace {

constexpr int kLanes = STOKER_LANES;
#if STOKER_LANES == 16 || defined(__aarch64__)
constexpr int kAccumulators = 24;  // Of 32 registers.
#else
constexpr int kAccumulators = 12;  // Of 16.
#endif
#ifdef STOKER_BF16_DOT
constexpr bool kBf16Dot = true;
#else
constexpr bool kBf16Dot = false;
#endif
#ifdef STOKER_BYTE_DOT
constexpr bool kByteDot = true;
#else
constexpr bool kByteDot = false;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }

template <class V = Vec>
INLINE V load(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
INLINE void store(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

// Through integers, because float arithmetic would disturb a word that holds two bfloat16.
INLINE Vec splat(float x) { return (Vec)(Bits{} + bit_cast<uint32_t>(x)); }

INLINE Vec load_some(const float* from, int count, float rest = 0) {
  if (count >= kLanes) return load(from);
  Vec v = splat(rest);
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
}

INLINE void store_some(float* to, int count, Vec v) {
  if (count >= kLanes) return store(to, v);
  for (int i = 0; i < count; ++i) to[i] = v[i];
}

// Calls `body(at, count)` for each vector. Whole vectors get a constant count, so that the tests
// in load_some and store_some vanish from the loop.
template <class Body>
INLINE void each_vector(int count, Body body) {
  int at = 0;
  for (; at + kLanes <= count; at += kLanes) body(at, kLanes);
  if (at < count) body(at, count - at);
}

INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

INLINE Vec mul_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif STOKER_LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// The multiplication reads `a` from memory itself.
INLINE Vec mul_add_from(const float& a, Vec b, Vec c) {
#if defined(__AVX512F__)
  asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(c) : "v"(b), "m"(a));
  return c;
#else
  return mul_add(splat(a), b, c);
#endif
}

// Passes over a NaN in `x`.
INLINE Vec larger(Vec x, Vec best) { return x > best ? x : best; }

template <class Combine>
INLINE float fold(Vec v, Combine combine) {
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
#ifdef __clang__
    Vec other;
    UNROLL for (int i = 0; i < kLanes; ++i) other[i] = v[i ^ half];
#else
    const Vec other = __builtin_shuffle(v, lane_numbers() ^ half);
#endif
    v = combine(v, other);
  }
  return v[0];
}

INLINE float sum_of(Vec v) {
  return fold(v, [](Vec a, Vec b) INLINED { return a + b; });
}
INLINE float max_of(Vec v) {
  return fold(v, [](Vec a, Vec b) INLINED { return larger(a, b); });
}

constexpr float kLog2e = 1.44269504088896f;

// For x up to 127. Exactly 1 at 0 and exactly 0 below -125; NaN stays NaN.
INLINE Vec exp2(Vec x) {
  const Vec shifted = x + 0x1.8p23f;  // Leaves the nearest integer in the low bits.
  const Vec f = x - (shifted - 0x1.8p23f);
  // A minimax fit on [-0.5, 0.5], within two units in the last place.
  Vec p = splat(1.326472722e-3f);
  p = mul_add(p, f, splat(9.671512640e-3f));
  p = mul_add(p, f, splat(5.550733743e-2f));
  p = mul_add(p, f, splat(2.402224208e-1f));
  p = mul_add(p, f, splat(6.931469776e-1f));
  p = mul_add(p, f, splat(1.0f));
  const Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < -125.0f ? Vec{} : p * power;
}

INLINE Vec load_f16(const void* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(from));
#elif STOKER_LANES == 8
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  const Bits half = __builtin_convertvector(load<Halves>(from), Bits);
  const Bits rest = (half & 0x7FFF) << 13;
  const Bits size = rest >= 0x7C00u << 13 ? rest | 0x7F800000 : (Bits)((Vec)rest * 0x1p112f);
  return (Vec)(size | (half & 0x8000) << 16);
#endif
}

// The first and the second bfloat16 of each word.
INLINE Vec first_half(Bits pairs) { return (Vec)(pairs << 16); }
INLINE Vec second_half(Bits pairs) { return (Vec)(pairs & 0xFFFF0000); }

INLINE Vec dot_pairs(Bits a, Bits b, Vec sum) {
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  return mul_add(first_half(a), first_half(b), mul_add(second_half(a), second_half(b), sum));
#endif
}

// In each word, the sum of two products of 16-bit integers.
INLINE Ints dot_shorts(Shorts a, Shorts b) {
#if defined(__AVX512BW__)
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif STOKER_LANES == 8
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif STOKER_LANES == 4 && defined(__x86_64__)
  return (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  const auto low = [](Shorts x) INLINED { return (Ints)((Bits)x << 16) >> 16; };
  return low(a) * low(b) + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

INLINE Shorts even_bytes(Ints x) { return (Shorts)((UnsignedShorts)x << 8) >> 8; }
INLINE Shorts odd_bytes(Ints x) { return (Shorts)x >> 8; }

// In each half word, the sum of two products of an unsigned byte and a signed one. It must fit.
INLINE Shorts dot_byte_pairs(Bits u, Ints s) {
#if defined(__AVX512BW__)
  return (Shorts)_mm512_maddubs_epi16((__m512i)u, (__m512i)s);
#elif STOKER_LANES == 8
  return (Shorts)_mm256_maddubs_epi16((__m256i)u, (__m256i)s);
#else
  return (Shorts)(u & 0x00FF00FF) * even_bytes(s) + (Shorts)(u >> 8 & 0x00FF00FF) * odd_bytes(s);
#endif
}

// Adds four such products to each word.
INLINE Ints dot_bytes(Bits u, Ints s, Ints sum) {
#ifdef __AVX512VNNI__
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)u, (__m512i)s);
#else
  return sum + dot_shorts((Shorts)(u & 0x00FF00FF), even_bytes(s)) +
         dot_shorts((Shorts)(u >> 8 & 0x00FF00FF), odd_bytes(s));
#endif
}

// Integer sums may be reordered, and the compiler would gather products until registers run out.
INLINE void keep_in_register([[maybe_unused]] Ints& x) {
#if defined(__AVX512F__) || STOKER_LANES == 8 || (STOKER_LANES == 4 && defined(__x86_64__))
  asm("" : "+v"(x));
#endif
}

// Compilers convert between these widths one lane at a time.
INLINE Ints load_bytes(const void* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xFFFF, load<__m128i>(from));
#elif STOKER_LANES == 8
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  return __builtin_convertvector(load<Bytes>(from), Ints);
#endif
}

INLINE Bits load_halves(const void* from) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xFFFF, load<__m256i>(from));
#elif STOKER_LANES == 8
  return (Bits)_mm256_cvtepu16_epi32(load<__m128i>(from));
#else
  return __builtin_convertvector(load<Halves>(from), Bits);
#endif
}

INLINE Shorts load_bytes_as_shorts(const void* from) {
#if defined(__AVX512BW__)
  return (Shorts)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif STOKER_LANES == 8
  return (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
  typedef int8_t Twice __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Twice>(from), Shorts);
#endif
}

INLINE Bytes low_bytes(Ints x) {
#if STOKER_LANES == 8
  const Ints gathered = (Ints)_mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0C080400));
  return (Bytes)(uint32_t(gathered[0]) | uint64_t(gathered[4]) << 32);
#else
  return __builtin_convertvector(x, Bytes);
#endif
}

INLINE Halves to_bf16(Vec v) {
#ifdef __AVX512BF16__
  return (Halves)_mm512_cvtneps_pbh(v);
#else
  const Bits rounded = ((Bits)v + 0x7FFF + ((Bits)v >> 16 & 1)) >> 16;
  return __builtin_convertvector(v != v ? Bits{} + 0x7FC0 : rounded, Halves);
#endif
}

}  // namespace
}  // namespace stoker
