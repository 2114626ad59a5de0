// The gated delta rule, a token at a time. A lane is one column of the state.
#pragma once

#include "rowwise.h"

namespace stoker {
namespace {

void convolve(const float* const* inputs, const float* weights, size_t stride, int taps, int count,
              float* out) {
  each_vector(count, [&](int at, int n) INLINED {
    Vec sum{};
    for (int tap = 0; tap < taps; ++tap) {
      sum = mul_add(load_some(inputs[tap] + at, n), load_some(weights + tap * stride + at, n), sum);
    }
    store_some(out + at, n, times_sigmoid(sum, sum));
  });
}

void delta_step(const float* from, const float* q, const float* k, int key_dim, const float* v,
                int columns, float decay, float strength, float* to, float* out) {
  constexpr int kVecs = kStrip / kLanes;
  Vec change[kVecs] = {}, sums[kVecs] = {};
  for (int i = 0; i < key_dim; ++i) {
    __builtin_prefetch(from + (i + 16) * kStrip);
    __builtin_prefetch(from + (i + 16) * kStrip + kPanel);
    UNROLL for (int j = 0; j < kVecs; ++j) {
      change[j] = mul_add(splat(k[i]), load(from + i * kStrip + j * kLanes), change[j]);
    }
  }
  UNROLL for (int j = 0; j < kVecs; ++j) {
    change[j] = (load_some(v + j * kLanes, columns - j * kLanes) - change[j] * decay) * strength;
  }
  for (int i = 0; i < key_dim; ++i) {
    const Vec key = splat(k[i]), query = splat(q[i]);
    UNROLL for (int j = 0; j < kVecs; ++j) {
      const Vec state = mul_add(key, change[j], load(from + i * kStrip + j * kLanes) * decay);
      store(to + i * kStrip + j * kLanes, state);
      sums[j] = mul_add(query, state, sums[j]);
    }
  }
  UNROLL for (int j = 0; j < kVecs; ++j)
      store_some(out + j * kLanes, columns - j * kLanes, sums[j]);
}

}  // namespace
}  // namespace stoker
