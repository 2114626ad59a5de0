// The gated delta rule, one token at a time. A lane is one column of the state.
#pragma once

#include "recurrent.h"
#include "rowwise.h"

namespace stoker {
namespace {

void causal_conv1d_silu(const float* const* inputs, const float* weights, size_t stride,
                        int conv_kernel_size, int count, float* out) {
  for_each_vector(count, [&](int at, int n) INLINE_LAMBDA {
    const Vec sum = sum_taps(inputs, weights, stride, conv_kernel_size, at, n);
    store_partial(out + at, n, mul_sigmoid(sum, sum));
  });
}

void gated_delta_step(const float* from, const float* q, const float* k, int head_k_dim,
                      const float* v, int columns, float decay, float beta, float* to,
                      bool is_non_temporal, const float* ahead, float* out) {
  constexpr int kVecs = kStateStrip / kLanes;
  Vec delta[kVecs] = {}, sums[kVecs] = {};
  for (int i = 0; i < head_k_dim; ++i) {
    __builtin_prefetch(from + (i + 16) * kStateStrip);
    __builtin_prefetch(from + (i + 16) * kStateStrip + kPanel);
    UNROLL for (int j = 0; j < kVecs; ++j) {
      delta[j] = mul_add(splat(k[i]), load(from + i * kStateStrip + j * kLanes), delta[j]);
    }
  }
  UNROLL for (int j = 0; j < kVecs; ++j) {
    delta[j] = (load_partial(v + j * kLanes, columns - j * kLanes) - delta[j] * decay) * beta;
  }
  for (int i = 0; i < head_k_dim; ++i) {
    const Vec key = splat(k[i]), query = splat(q[i]);
    __builtin_prefetch(ahead + i * kStateStrip);
    __builtin_prefetch(ahead + i * kStateStrip + kPanel);
    UNROLL for (int j = 0; j < kVecs; ++j) {
      const Vec state = mul_add(key, delta[j], load(from + i * kStateStrip + j * kLanes) * decay);
      float* place = to + i * kStateStrip + j * kLanes;
      is_non_temporal ? store_non_temporal(place, state) : store(place, state);
      sums[j] = mul_add(query, state, sums[j]);
    }
  }
  if (is_non_temporal) store_fence();
  UNROLL for (int j = 0; j < kVecs; ++j) {
    store_partial(out + j * kLanes, columns - j * kLanes, sums[j]);
  }
}

}  // namespace
}  // namespace stoker
