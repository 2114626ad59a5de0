// A thin SIMD layer over the compiler's vector extensions. The intrinsics of every instruction set
// are here.
//
// Code in this directory has internal linkage and uses no standard library templates: the linker
// keeps one copy of a template, and it might be one with instructions that the machine lacks.
#pragma once

#include "../scalar.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 24")

namespace stoker {
namespace {

constexpr int kLanes = STOKER_LANES;
#if STOKER_LANES == 16 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
constexpr int kAccumulators = kRegisters * 3 / 4;
#ifdef STOKER_BF16_DOT
constexpr bool kHasBf16Dot = true;
#else
constexpr bool kHasBf16Dot = false;
#endif
#ifdef STOKER_BYTE_DOT
constexpr bool kHasByteDot = true;
#else
constexpr bool kHasByteDot = false;
#endif
// Without i8mm, Arm's byte dot takes both operands as signed.
#if defined(STOKER_BYTE_DOT) && defined(__aarch64__) && !defined(__ARM_FEATURE_MATMUL_INT8)
constexpr bool kByteDotIsSigned = true;
#else
constexpr bool kByteDotIsSigned = false;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
// A Vec at any address.
typedef float StoredVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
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

// Broadcasts through integers, because float arithmetic would alter a word that holds two bfloat16.
INLINE Vec splat(float x) { return (Vec)(Bits{} + bit_cast<uint32_t>(x)); }

// Loads up to `count` floats. The remaining lanes are set to `fill`.
INLINE Vec load_partial(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  Vec v = splat(fill);
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
}

INLINE void store_partial(float* to, int count, Vec v) {
  if (count >= kLanes) return store(to, v);
  for (int i = 0; i < count; ++i) to[i] = v[i];
}

// A non-temporal store, which does not first read the line. `to` must be aligned to a Vec, and
// `store_fence` must follow before another thread reads it.
INLINE void store_non_temporal(float* to, Vec v) {
#if defined(__AVX512F__)
  _mm512_stream_ps(to, v);
#elif STOKER_LANES == 8
  _mm256_stream_ps(to, v);
#else
  store(to, v);
#endif
}

INLINE void store_fence() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

// Calls `body(at, count)` for each vector. Whole vectors get a constant count, so that the checks
// in load_partial and store_partial vanish from the loop.
template <class Body>
INLINE void for_each_vector(int count, Body body) {
  int at = 0;
  for (; at + kLanes <= count; at += kLanes) body(at, kLanes);
  if (at < count) body(at, count - at);
}

INLINE Ints lane_indices() {
  static constexpr int32_t indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(indices);
}

INLINE Vec mul_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif STOKER_LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#elif STOKER_LANES == 16  // Emulated. It must round once, to give the bits of the real instruction.
  for (int at = 0; at < kLanes; at += 8) {
    const auto half = [at](const Vec& v) INLINE_LAMBDA { return load<__m256>((float*)&v + at); };
    store((float*)&c + at, _mm256_fmadd_ps(half(a), half(b), half(c)));
  }
  return c;
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// sum += a * b, in the register of `sum`. Left to choose, compilers overwrite an operand instead,
// and then spill sums to get them back in place.
INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(__AVX512F__) || STOKER_LANES == 8
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = mul_add(a, b, sum);
#endif
}

// The lane-wise maximum. A NaN in `x` is ignored.
INLINE Vec max_skip_nan(Vec x, Vec best) { return x > best ? x : best; }

// Lane i of the result is lane i ^ `distance` of `v`. The distance must be a constant.
INLINE Vec swap_lanes(Vec v, int distance) {
#ifdef __clang__
  Vec other;
  UNROLL for (int i = 0; i < kLanes; ++i) other[i] = v[i ^ distance];
  return other;
#else
  return __builtin_shuffle(v, lane_indices() ^ distance);
#endif
}

// A horizontal reduction, in a fixed butterfly order.
template <class Combine>
INLINE float reduce_lanes(Vec v, Combine combine) {
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) v = combine(v, swap_lanes(v, half));
  return v[0];
}

INLINE float reduce_sum(Vec v) {
  return reduce_lanes(v, [](Vec a, Vec b) INLINE_LAMBDA { return a + b; });
}
INLINE float reduce_max(Vec v) {
  return reduce_lanes(v, [](Vec a, Vec b) INLINE_LAMBDA { return max_skip_nan(a, b); });
}

// Lane i of the result is the reduction of `v[i]`, at a third of the cost of reducing each alone.
// It overwrites `v`.
template <class Combine>
INLINE Vec reduce_each(Vec* v, Combine combine) {
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    const Ints is_second = (lane_indices() & half) != 0;
    UNROLL for (int i = 0; i < half; ++i) {
      const Vec first = v[i], second = v[i + half];
      v[i] = combine(is_second ? second : first, swap_lanes(is_second ? first : second, half));
    }
  }
  return v[0];
}

// A polynomial of each x. The coefficients start with the constant term.
template <int N, int Terms>
INLINE void polynomial_each(const Vec (&x)[N], const float (&coefficients)[Terms], Vec (&sums)[N]) {
  UNROLL for (Vec& sum : sums) sum = splat(coefficients[Terms - 1]);
  UNROLL for (int term = Terms - 2; term >= 0; --term) {
    UNROLL for (int i = 0; i < N; ++i) sums[i] = mul_add(sums[i], x[i], splat(coefficients[term]));
  }
}

constexpr float kLog2e = 1.44269504088896f;

// Replaces each x with 2^x, for x up to 127. It is exactly 1 at 0 and exactly 0 below -125, and NaN
// stays NaN. The vectors advance together, since one alone is bound by latency.
template <int N>
INLINE void exp2_each(Vec (&x)[N]) {
  // A minimax fit on [-0.5, 0.5], within two units in the last place.
  constexpr float kFit[] = {
      1.0f, 6.931469776e-1f, 2.402224208e-1f, 5.550733743e-2f, 9.671512640e-3f, 1.326472722e-3f};
  Vec shifted[N], f[N], p[N];
  UNROLL for (int i = 0; i < N; ++i) shifted[i] =
      x[i] + 0x1.8p23f;  // The integer is in the low bits.
  UNROLL for (int i = 0; i < N; ++i) f[i] = x[i] - (shifted[i] - 0x1.8p23f);
  polynomial_each(f, kFit, p);
  UNROLL for (int i = 0; i < N; ++i) {
#if defined(__AVX512F__)
    const __mmask16 is_normal = _mm512_cmp_ps_mask(x[i], splat(-125), _CMP_NLT_UQ);
    x[i] = _mm512_maskz_scalef_ps(is_normal, p[i], shifted[i] - 0x1.8p23f);
#else
    const Vec power = (Vec)(((Bits)shifted[i] + 127) << 23);
    x[i] = x[i] < -125.0f ? Vec{} : p[i] * power;
#endif
  }
}

INLINE Vec exp2(Vec x) {
  Vec one[] = {x};
  exp2_each(one);
  return one[0];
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
  const Bits shifted = (half & 0x7FFF) << 13;
  const Bits magnitude =
      shifted >= 0x7C00u << 13 ? shifted | 0x7F800000 : (Bits)((Vec)shifted * 0x1p112f);
  return (Vec)(magnitude | (half & 0x8000) << 16);
#endif
}

// Converts the first or the last half of a whole vector of float16.
template <bool Last>
INLINE Vec widen_f16(UnsignedShorts both) {
#if defined(__AVX512F__)
  const __m256i half = _mm512_maskz_extracti64x4_epi64(0xF, (__m512i)both, Last);
  return load_f16(&half);
#else
  return load_f16(reinterpret_cast<const char*>(&both) + 2 * kLanes * Last);
#endif
}

// x & Mask. Without a spare register, the mask stays in memory: compilers would rather spill a sum.
template <uint32_t Mask, bool SpareRegister>
INLINE Bits keep_bits(Bits x) {
#if STOKER_LANES == 8
  if constexpr (!SpareRegister) {
    alignas(32) static const uint32_t masks[] = {Mask, Mask, Mask, Mask, Mask, Mask, Mask, Mask};
    asm("vpand %2, %1, %0" : "=x"(x) : "x"(x), "m"(masks));
    return x;
  }
#elif defined(__aarch64__)
  if constexpr (!SpareRegister) {
    static const Bits masks = {Mask, Mask, Mask, Mask};
    Bits mask;
    asm volatile("ldr %q0, %1" : "=w"(mask) : "m"(masks));
    return x & mask;
  }
#endif
  return x & Mask;
}

// The first and the second bfloat16 of each 32-bit word, as floats.
INLINE Vec even_bf16(Bits pairs) { return (Vec)(pairs << 16); }
template <bool SpareRegister = true>
INLINE Vec odd_bf16(Bits pairs) {
  return (Vec)keep_bits<0xFFFF0000, SpareRegister>(pairs);
}

INLINE Vec dot_bf16_pairs(Bits a, Bits b, Vec sum) {
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#elif defined(STOKER_BF16_DOT) && defined(__aarch64__)
  return vbfdotq_f32(sum, (bfloat16x8_t)a, (bfloat16x8_t)b);
#else
  return mul_add(even_bf16(a), even_bf16(b), mul_add(odd_bf16(a), odd_bf16(b), sum));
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
  const auto low = [](Shorts x) INLINE_LAMBDA { return (Ints)((Bits)x << 16) >> 16; };
  return low(a) * low(b) + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

INLINE Shorts even_bytes(Ints x) { return (Shorts)((UnsignedShorts)x << 8) >> 8; }
INLINE Shorts odd_bytes(Ints x) { return (Shorts)x >> 8; }

// Adds two products of an unsigned byte and a signed one to each 16-bit lane. The two must fit in
// 16 bits together, and the sum wraps around.
INLINE Ints add_byte_pairs(Bits u, Ints s, Ints sum) {
#if defined(__AVX512BW__) || STOKER_LANES == 8
  Ints pairs;  // As in `add_product`, the assembly keeps the sum in place.
  asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
               : "+v"(sum), "=&v"(pairs)
               : "v"(u), "v"(s));
  return sum;
#else
  const Shorts even = (Shorts)(u & 0x00FF00FF) * even_bytes(s);
  const Shorts odd = (Shorts)(u >> 8 & 0x00FF00FF) * odd_bytes(s);
  return (Ints)((UnsignedShorts)sum + (UnsignedShorts)even + (UnsignedShorts)odd);
#endif
}

// Adds four products of an unsigned byte and a signed one to each word, as VNNI does. With
// kByteDotIsSigned, `u` is signed too.
INLINE Ints dot_bytes(Bits u, Ints s, Ints sum) {
#ifdef __AVX512VNNI__  // As in `add_product`, the assembly keeps the sum in place.
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(u), "v"(s));
  return sum;
#elif defined(__AVXVNNI__)
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(u), "x"(s));
  return sum;
#elif defined(STOKER_BYTE_DOT) && defined(__ARM_FEATURE_MATMUL_INT8)
  return vusdotq_s32(sum, (uint8x16_t)u, (int8x16_t)s);
#elif defined(STOKER_BYTE_DOT) && defined(__aarch64__)
  return vdotq_s32(sum, (int8x16_t)u, (int8x16_t)s);
#else
  return sum + dot_shorts((Shorts)(u & 0x00FF00FF), even_bytes(s)) +
         dot_shorts((Shorts)(u >> 8 & 0x00FF00FF), odd_bytes(s));
#endif
}

// Arm's i8mm multiplies a 2 x 8 matrix of bytes by an 8 x 2 one, at twice the rate of its dot.
#if defined(STOKER_BYTE_DOT) && defined(__ARM_FEATURE_MATMUL_INT8)
#define STOKER_BYTE_MATMUL

// Two words of each of four outputs, times two words of each of two rows.
struct ByteMatmul {
  struct Weights {
    Bits low, high;  // Of the first two outputs, and of the last two.
  };
  Ints low, high;  // The sums of those outputs, as [output][row].

  static INLINE ByteMatmul start(int first_row, int second_row) {
    const Ints sums{first_row, second_row, first_row, second_row};
    return {sums, sums};
  }
  static INLINE Weights weights(Bits first_word, Bits second_word) {
    return {vzip1q_u32(first_word, second_word), vzip2q_u32(first_word, second_word)};
  }
  static INLINE Ints inputs(const int32_t* first_row, const int32_t* second_row) {
    return vcombine_s32(vld1_s32(first_row), vld1_s32(second_row));
  }
  INLINE void add(Weights weights, Ints inputs) {
    low = vusmmlaq_s32(low, (uint8x16_t)weights.low, (int8x16_t)inputs);
    high = vusmmlaq_s32(high, (uint8x16_t)weights.high, (int8x16_t)inputs);
  }
  INLINE Ints row(int index) const { return index ? vuzp2q_s32(low, high) : vuzp1q_s32(low, high); }
};
#endif

#if STOKER_LANES >= 8 || defined(__aarch64__)
constexpr bool kHasByteLookup = true;
#else
constexpr bool kHasByteLookup = false;
#endif

// Replaces each byte, which is below 16, with that entry of a table. Slow without kHasByteLookup.
INLINE Bits lookup_bytes(const uint8_t (&table)[16], Bits indices) {
#if defined(__AVX512BW__)
  const __m512i tables = _mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(table));
  return (Bits)_mm512_shuffle_epi8(tables, (__m512i)indices);
#elif STOKER_LANES == 8
  const __m256i tables = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return (Bits)_mm256_shuffle_epi8(tables, (__m256i)indices);
#elif defined(__aarch64__)
  return (Bits)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
#elif STOKER_LANES == 16  // Emulated.
  for (char* part = (char*)&indices; part < (char*)(&indices + 1); part += 16) {
    store(part, _mm_shuffle_epi8(load<__m128i>(table), load<__m128i>(part)));
  }
  return indices;
#else
  auto* bytes = reinterpret_cast<uint8_t*>(&indices);
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = table[bytes[i]];
  return indices;
#endif
}

// Within each 16 bytes, alternates the first or the last eight bytes of `a` with those of `b`.
template <bool Last>
INLINE Bits interleave_bytes(Bits a, Bits b) {
#if defined(__AVX512BW__)
  return (Bits)(Last ? _mm512_unpackhi_epi8((__m512i)a, (__m512i)b)
                     : _mm512_unpacklo_epi8((__m512i)a, (__m512i)b));
#elif STOKER_LANES == 8
  return (Bits)(Last ? _mm256_unpackhi_epi8((__m256i)a, (__m256i)b)
                     : _mm256_unpacklo_epi8((__m256i)a, (__m256i)b));
#elif defined(__aarch64__)
  return (Bits)(Last ? vzip2q_u8((uint8x16_t)a, (uint8x16_t)b)
                     : vzip1q_u8((uint8x16_t)a, (uint8x16_t)b));
#else
  Bits both;
  for (int i = 0; i < 4 * kLanes; ++i) {
    ((char*)&both)[i] = ((char*)(i % 2 ? &b : &a))[i / 16 * 16 + 8 * Last + i % 16 / 2];
  }
  return both;
#endif
}

// The inverse of `interleave_bytes`: the even or the odd bytes of its two results.
template <bool Odd>
INLINE Bits deinterleave_bytes(Bits first, Bits last) {
  [[maybe_unused]] const auto widen = [](Bits x) INLINE_LAMBDA {
    return Odd ? (UnsignedShorts)x >> 8 : (UnsignedShorts)x & 0xFF;
  };
#if defined(__AVX512BW__)
  return (Bits)_mm512_packus_epi16((__m512i)widen(first), (__m512i)widen(last));
#elif STOKER_LANES == 8
  return (Bits)_mm256_packus_epi16((__m256i)widen(first), (__m256i)widen(last));
#elif defined(__aarch64__)
  return (Bits)(Odd ? vuzp2q_u8((uint8x16_t)first, (uint8x16_t)last)
                    : vuzp1q_u8((uint8x16_t)first, (uint8x16_t)last));
#else
  Bits half;
  for (int i = 0; i < 4 * kLanes; ++i) {
    ((char*)&half)[i] = ((char*)(i % 16 < 8 ? &first : &last))[i / 16 * 16 + i % 8 * 2 + Odd];
  }
  return half;
#endif
}

INLINE bool is_zero(Bits x) {
#if defined(__AVX512F__)
  return !_mm512_test_epi32_mask((__m512i)x, (__m512i)x);
#elif STOKER_LANES == 8
  return _mm256_testz_si256((__m256i)x, (__m256i)x);
#else
  uint32_t any = 0;
  UNROLL for (int i = 0; i < kLanes; ++i) any |= x[i];
  return !any;
#endif
}

// An optimization barrier. The compiler may reorder integer sums, and would otherwise hoist
// products until it runs out of registers.
INLINE void keep_in_register([[maybe_unused]] Ints& x) {
#if defined(__AVX512F__) || STOKER_LANES == 8 || (STOKER_LANES == 4 && defined(__x86_64__))
  asm volatile("" : "+v"(x));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(x));
#endif
}

// Conversions between widths, with intrinsics because compilers do them one lane at a time.
INLINE Ints load_bytes(const void* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xFFFF, load<__m128i>(from));
#elif STOKER_LANES == 8
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#elif defined(__aarch64__)
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
#else
  return __builtin_convertvector(load<Bytes>(from), Ints);
#endif
}

INLINE Ints load_unsigned_bytes(const void* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(from));
#elif STOKER_LANES == 8
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#elif defined(__aarch64__)
  const uint8x8_t bytes = vcreate_u8(load<uint32_t>(from));
  return (Ints)vmovl_u16(vget_low_u16(vmovl_u8(bytes)));
#else
  return load_bytes(from) & 0xFF;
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
  typedef int8_t DoubleBytes __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<DoubleBytes>(from), Shorts);
#endif
}

INLINE Bytes low_bytes(Ints x) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_maskz_cvtepi32_epi8(0xFFFF, (__m512i)x);
#elif defined(__aarch64__)
  const int16x4_t shorts = vmovn_s32(x);
  return (Bytes)vget_lane_s32((int32x2_t)vmovn_s16(vcombine_s16(shorts, shorts)), 0);
#elif STOKER_LANES == 8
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
