// Online softmax, as in FlashAttention.
#pragma once

#include "vec_math.h"

namespace stoker {
namespace {

// The online softmax states of some rows. A row holds `width` weighted sums of values, then the
// maximum score, then the sum of the weights.
struct SoftmaxState {
  float* data;
  int width;

  int stride() const { return width + kPanel; }
  float* operator[](int row) const { return data + size_t(row) * stride(); }

  void clear(int rows) const {
    __builtin_memset(data, 0, sizeof(float) * rows * stride());
    for (int row = 0; row < rows; ++row) (*this)[row][width] = -kInfinity;
  }

  // Merges the state of the next KV segment into a row.
  void merge_from(int row, const float* next) const {
    if (next[width + 1] == 0) return;  // The row attends to no key of that segment.
    float* state = (*this)[row];
    const float new_max = next[width] > state[width] ? next[width] : state[width];
    const Vec old_scale = exp2(splat(state[width] - new_max));
    const Vec next_scale = exp2(splat(next[width] - new_max));
    for (int at = 0; at < width; at += kLanes) {
      store(state + at, mul_add(load(next + at), next_scale, load(state + at) * old_scale));
    }
    state[width] = new_max;
    state[width + 1] = state[width + 1] * old_scale[0] + next[width + 1] * next_scale[0];
  }

  // Adds the weight of a score that has no value to a row's sum of weights.
  void add_sink(int row, float score) const {
    float* state = (*this)[row];
    state[width + 1] += exp2(at_most(splat(score - state[width]), 126))[0];
  }

  // Writes a row's first `count` sums, divided by the sum of its weights.
  void normalize(int row, int count, float* out) const {
    const Vec scale = splat(1 / (*this)[row][width + 1]);
    for (int at = 0; at < count; at += kLanes) {
      store_partial(out + at, count - at, load((*this)[row] + at) * scale);
    }
  }
};

}  // namespace
}  // namespace stoker
