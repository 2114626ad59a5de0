// Kernels over one row. The tail of a row goes through the same vector code as the rest.
#pragma once

#include "vec.h"

namespace stoker {
namespace {

INLINE float sum_of_squares(const float* x, int count) {
  Vec squares{};
  each_vector(count, [&](int at, int n) INLINED {
    const Vec v = load_some(x + at, n);
    squares = mul_add(v, v, squares);
  });
  return sum_of(squares);
}

void rms_norm(const float* x, const float* gain, float eps, int count, float* out) {
  const float scale = 1 / __builtin_sqrtf(sum_of_squares(x, count) / count + eps);
  each_vector(count, [&](int at, int n) INLINED {
    store_some(out + at, n, load_some(x + at, n) * scale * load_some(gain + at, n));
  });
}

void layer_norm(const float* x, const float* gain, const float* bias, float eps, int count,
                float* out) {
  Vec sum{};
  each_vector(count, [&](int at, int n) INLINED { sum += load_some(x + at, n); });
  const float mean = sum_of(sum) / count;
  each_vector(count,
              [&](int at, int n) INLINED { store_some(out + at, n, load_some(x + at, n) - mean); });
  rms_norm(out, gain, eps, count, out);
  each_vector(count, [&](int at, int n) INLINED {
    store_some(out + at, n, load_some(out + at, n) + load_some(bias + at, n));
  });
}

void scale(const float* x, float factor, const float* base, int count, float* out) {
  each_vector(count, [&](int at, int n) INLINED {
    const Vec v = load_some(x + at, n);
    store_some(out + at, n, base ? mul_add(v, splat(factor), load_some(base + at, n)) : v * factor);
  });
}

void normalise(float* x, int count, float length) {
  scale(x, length / __builtin_sqrtf(sum_of_squares(x, count) + 1e-6f), nullptr, count, x);
}

INLINE Vec times_sigmoid(Vec x, Vec of) {
  const Vec power = of * -kLog2e;
  return x / (1.0f + exp2(power > 126.0f ? splat(126) : power));
}

void activate(Activation kind, const float* x, const float* times, int count, float* out) {
  const auto apply = [&](auto function) INLINED {
    each_vector(count, [&](int at, int n) INLINED {
      const Vec y = function(load_some(x + at, n));
      store_some(out + at, n, times ? y * load_some(times + at, n) : y);
    });
  };
  switch (kind) {
    case Activation::silu:
      return apply([](Vec v) INLINED { return times_sigmoid(v, v); });
    case Activation::gelu:  // The tanh form, since (1 + tanh(u)) / 2 is sigmoid(2u).
      return apply([](Vec v) INLINED {
        return times_sigmoid(v, 1.5957691216f * v * (1.0f + 0.044715f * v * v));
      });
    case Activation::sigmoid:
      return apply([](Vec v) INLINED { return times_sigmoid(splat(1), v); });
  }
}

void add(const float* a, const float* b, int count, float* out) {
  each_vector(count, [&](int at, int n) INLINED {
    store_some(out + at, n, load_some(a + at, n) + load_some(b + at, n));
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

void rotate(float* x, const float* cos, const float* sin, int pairs, bool interleaved) {
  if (interleaved) return rotate_pairs<2>(x, x + 1, cos, sin, pairs);
  rotate_pairs<1>(x, x + pairs, cos, sin, pairs);
}

}  // namespace
}  // namespace stoker
