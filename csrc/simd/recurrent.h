// The short convolution and linear attention, one token at a time.
#pragma once

#include "../layer_kernels.h"
#include "vec.h"

namespace stoker {
namespace {

// The sum of inputs[i] * weights[i * stride], for the `n` channels from `at` on.
INLINE Vec sum_taps(const float* const* inputs, const float* weights, size_t stride,
                    int kernel_size, int at, int n) {
  Vec sum{};
  for (int tap = 0; tap < kernel_size; ++tap) {
    sum = mul_add(load_partial(inputs[tap] + at, n), load_partial(weights + tap * stride + at, n),
                  sum);
  }
  return sum;
}

void causal_conv1d(const float* const* inputs, const float* weights, size_t stride, int kernel_size,
                   int count, float* out) {
  for_each_vector(count, [&](int at, int n) INLINE_LAMBDA {
    store_partial(out + at, n, sum_taps(inputs, weights, stride, kernel_size, at, n));
  });
}

// Updates C columns from `first` on, which belong to these value heads. A lane is a key channel, so
// that value heads of any width fill the vectors. The columns share the loads of q and k.
template <bool kDecayPerChannel, bool kDeltaRule, int C>
INLINE void update_columns(const LinearAttentionStep& step, int first, const int (&heads)[C]) {
  constexpr int kPrefetchFloats = 512;
  const int dim = step.head_k_dim;
  const float *q = step.q, *k = step.k, *from = step.from + first * dim;
  float* to = step.to + first * dim;
  const bool is_non_temporal = step.is_non_temporal;
  const float* channel_decays[C];
  Vec head_decays[C], values[C], sums[C] = {};
  UNROLL for (int c = 0; c < C; ++c) {
    if constexpr (kDecayPerChannel) {
      channel_decays[c] = step.decay + heads[c] * dim;
    } else {
      head_decays[c] = splat(step.decay[heads[c]]);
    }
    values[c] = splat(step.v[first + c]);
  }
  const auto decayed_state = [&](int c, int at, int n) INLINE_LAMBDA {
    const Vec state = load_partial(from + c * dim + at, n);
    if constexpr (kDecayPerChannel) {
      return state * load_partial(channel_decays[c] + at, n);
    } else {
      return state * head_decays[c];
    }
  };

  if constexpr (kDeltaRule) {
    Vec recalled[C] = {};
    for_each_vector(dim, [&](int at, int n) INLINE_LAMBDA {
      const Vec key = load_partial(k + at, n);
      UNROLL for (int c = 0; c < C; ++c) {
        recalled[c] = mul_add(key, decayed_state(c, at, n), recalled[c]);
      }
    });
    UNROLL for (int c = 0; c < C; ++c) {
      values[c] = (values[c] - reduce_sum(recalled[c])) * step.beta[heads[c]];
    }
  }
  for_each_vector(dim, [&](int at, int n) INLINE_LAMBDA {
    const Vec key = load_partial(k + at, n), query = load_partial(q + at, n);
    UNROLL for (int ahead = 0; ahead < C * kLanes; ahead += kPanel) {
      __builtin_prefetch(from + kPrefetchFloats + C * at + ahead);
    }
    UNROLL for (int c = 0; c < C; ++c) {
      const Vec state = mul_add(key, values[c], decayed_state(c, at, n));
      float* place = to + c * dim + at;
      is_non_temporal ? store_non_temporal(place, state) : store_partial(place, n, state);
      sums[c] = mul_add(query, state, sums[c]);
    }
  });
  UNROLL for (int c = 0; c < C; ++c) step.out[first + c] = reduce_sum(sums[c]);
}

template <bool kDecayPerChannel, bool kDeltaRule>
void update_tile(const LinearAttentionStep& step) {
  int head = step.first_column / step.head_v_dim, channel = step.first_column % step.head_v_dim;
  const auto next_head = [&]() INLINE_LAMBDA {
    if (channel == step.head_v_dim) channel = 0, ++head;
    ++channel;
    return head;
  };
  int column = 0;
  for (; column + 4 <= step.columns; column += 4) {
    const int heads[] = {next_head(), next_head(), next_head(), next_head()};
    update_columns<kDecayPerChannel, kDeltaRule>(step, column, heads);
  }
  for (; column < step.columns; ++column) {
    const int heads[] = {next_head()};
    update_columns<kDecayPerChannel, kDeltaRule>(step, column, heads);
  }
  if (step.is_non_temporal) store_fence();
}

void linear_attention_step(const LinearAttentionStep& step) {
  if (step.decay_per_channel) {
    return step.beta ? update_tile<true, true>(step) : update_tile<true, false>(step);
  }
  return step.beta ? update_tile<false, true>(step) : update_tile<false, false>(step);
}

}  // namespace
}  // namespace stoker
