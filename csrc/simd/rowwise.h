// Kernels over one row. The tail of a row goes through the same vector code as the rest.
#pragma once

#include "vec_math.h"

namespace stoker {
namespace {

INLINE float sum_of_squares(const float* x, int count) {
  Vec squares{};
  for_each_vector(count, [&](int at, int n) INLINE_LAMBDA {
    const Vec v = load_partial(x + at, n);
    squares = mul_add(v, v, squares);
  });
  return reduce_sum(squares);
}

void rms_norm(const float* x, const float* weight, float eps, int count, float* out) {
  const float scale = 1 / __builtin_sqrtf(sum_of_squares(x, count) / count + eps);
  for_each_vector(count, [&](int at, int n) INLINE_LAMBDA {
    store_partial(out + at, n, load_partial(x + at, n) * scale * load_partial(weight + at, n));
  });
}

void layer_norm(const float* x, const float* weight, const float* bias, float eps, int count,
                float* out) {
  Vec sum{};
  for_each_vector(count, [&](int at, int n) INLINE_LAMBDA { sum += load_partial(x + at, n); });
  const float mean = reduce_sum(sum) / count;
  Vec squares{};
  for_each_vector(count, [&](int at, int n) INLINE_LAMBDA {
    const Vec v = load_partial(x + at, n, mean) - mean;
    squares = mul_add(v, v, squares);
  });
  const float scale = 1 / __builtin_sqrtf(reduce_sum(squares) / count + eps);
  for_each_vector(count, [&](int at, int n) INLINE_LAMBDA {
    const Vec normalized = (load_partial(x + at, n) - mean) * scale;
    store_partial(out + at, n,
                  normalized * load_partial(weight + at, n) + load_partial(bias + at, n));
  });
}

void scale(const float* x, float factor, const float* base, int count, float* out) {
  for_each_vector(count, [&](int at, int n) INLINE_LAMBDA {
    const Vec v = load_partial(x + at, n);
    store_partial(out + at, n,
                  base ? mul_add(v, splat(factor), load_partial(base + at, n)) : v * factor);
  });
}

void l2_normalize(float* x, int count, float length) {
  scale(x, length / __builtin_sqrtf(sum_of_squares(x, count) + 1e-6f), nullptr, count, x);
}

// x * sigmoid(gate).
INLINE Vec mul_sigmoid(Vec x, Vec gate) {
  const Vec power = gate * -kLog2e;
  return x / (1.0f + exp2(power > 126.0f ? splat(126) : power));
}

// x * Phi(x), as relu(x) - |x| * Phi(-|x|). The absolute error is about 1e-7, plus the rounding of
// the result, at half the cost of `erf`. This takes `count` lanes of each of N vectors.
template <int N>
INLINE void gelu_erf(const float* x, const float* multiplier, int count, float* out) {
  // A weighted minimax fit of log2(Phi(-a)), up to 6.
  constexpr float kLog2Tail[] = {-9.999989772e-1f, -1.151148464f,   -4.589215247e-1f,
                                 -5.322421275e-2f, 7.966431629e-3f, -7.361937627e-4f,
                                 2.948371323e-5f};
  Vec a[N], tails[N];
  UNROLL for (int i = 0; i < N; ++i) a[i] = at_most(abs(load_partial(x + i * kLanes, count)), 6);
  polynomial_each(a, kLog2Tail, tails);
  exp2_each(tails);
  UNROLL for (int i = 0, at = 0; i < N; ++i, at += kLanes) {
    const Vec y = mul_add(-a[i], tails[i], at_least(load_partial(x + at, count), 0));
    store_partial(out + at, count, multiplier ? y * load_partial(multiplier + at, count) : y);
  }
}

void gelu_erf(const float* x, const float* multiplier, int count, float* out) {
  constexpr int kVecs = kRegisters / 16;  // With more, compilers run out of registers.
  const auto offset = [&](int at) INLINE_LAMBDA { return multiplier ? multiplier + at : nullptr; };
  int at = 0;
  for (; at + kVecs * kLanes <= count; at += kVecs * kLanes) {
    gelu_erf<kVecs>(x + at, offset(at), kLanes, out + at);
  }
  for (; at + kLanes <= count; at += kLanes) gelu_erf<1>(x + at, offset(at), kLanes, out + at);
  if (at < count) gelu_erf<1>(x + at, offset(at), count - at, out + at);
}

void activate(Activation activation, const float* x, const float* multiplier, int count,
              float* out) {
  const auto apply = [&](auto function) INLINE_LAMBDA {
    for_each_vector(count, [&](int at, int n) INLINE_LAMBDA {
      const Vec y = function(load_partial(x + at, n));
      store_partial(out + at, n, multiplier ? y * load_partial(multiplier + at, n) : y);
    });
  };
  switch (activation) {
    case Activation::silu:
      return apply([](Vec v) INLINE_LAMBDA { return mul_sigmoid(v, v); });
    case Activation::gelu:  // The tanh form, since (1 + tanh(u)) / 2 is sigmoid(2u).
      return apply([](Vec v) INLINE_LAMBDA {
        return mul_sigmoid(v, 1.5957691216f * v * (1.0f + 0.044715f * v * v));
      });
    case Activation::sigmoid:
      return apply([](Vec v) INLINE_LAMBDA { return mul_sigmoid(splat(1), v); });
    case Activation::gelu_erf:
      return gelu_erf(x, multiplier, count, out);
    case Activation::relu:
      return apply([](Vec v) INLINE_LAMBDA { return at_least(v, 0); });
    case Activation::tanh:
      return apply([](Vec v) INLINE_LAMBDA { return tanh(v); });
  }
}

void add(const float* a, const float* b, int count, float* out) {
  for_each_vector(count, [&](int at, int n) INLINE_LAMBDA {
    store_partial(out + at, n, load_partial(a + at, n) + load_partial(b + at, n));
  });
}

template <int Step>
INLINE void rotate_pairs(float* __restrict a, float* __restrict b, const float* __restrict cos,
                         const float* __restrict sin, int pairs) {
  for (int j = 0; j < pairs; ++j) {
    const float first = a[j * Step], second = b[j * Step];
    a[j * Step] = first * cos[j] - second * sin[j];
    b[j * Step] = second * cos[j] + first * sin[j];
  }
}

void apply_rope(float* x, const float* cos, const float* sin, int pairs, bool interleaved) {
  if (interleaved) return rotate_pairs<2>(x, x + 1, cos, sin, pairs);
  rotate_pairs<1>(x, x + pairs, cos, sin, pairs);
}

}  // namespace
}  // namespace stoker
