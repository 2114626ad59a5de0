// Kernels over one row. The tail of a row goes through the same vector code as the rest.
#pragma once

#include "vec.h"

namespace stoker {
namespace {

void rms_norm(const float* x, const float* gain, float eps, int count, float* out) {
  Vec squares{};
  each_vector(count, [&](int at, int n) INLINED {
    const Vec v = load_some(x + at, n);
    squares = mul_add(v, v, squares);
  });
  const float scale = 1 / __builtin_sqrtf(sum_of(squares) / count + eps);
  each_vector(count, [&](int at, int n) INLINED {
    store_some(out + at, n, load_some(x + at, n) * scale * load_some(gain + at, n));
  });
}

void silu_mul(const float* gate, const float* up, int count, float* out) {
  each_vector(count, [&](int at, int n) INLINED {
    const Vec g = load_some(gate + at, n), power = g * -kLog2e;
    const Vec silu = g / (1.0f + exp2(power > 126.0f ? splat(126) : power));
    store_some(out + at, n, silu * load_some(up + at, n));
  });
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
