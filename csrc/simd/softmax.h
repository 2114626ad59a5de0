// A softmax that is computed in pieces.
#pragma once

#include "vec.h"

namespace stoker {
namespace {

// A softmax state is `width` weighted sums, then the largest score and the sum of the weights.
struct States {
  float* data;
  int width;

  int stride() const { return width + kPanel; }
  float* operator[](int row) const { return data + size_t(row) * stride(); }

  void clear(int rows) const {
    __builtin_memset(data, 0, sizeof(float) * rows * stride());
    for (int row = 0; row < rows; ++row) (*this)[row][width] = -kInfinity;
  }

  void absorb(int row, const float* next) const {
    if (next[width + 1] == 0) return;  // The row sees no key of that segment.
    float* state = (*this)[row];
    const float top = next[width] > state[width] ? next[width] : state[width];
    const Vec old_share = exp2(splat(state[width] - top));
    const Vec new_share = exp2(splat(next[width] - top));
    for (int at = 0; at < width; at += kLanes) {
      store(state + at, mul_add(load(next + at), new_share, load(state + at) * old_share));
    }
    state[width] = top;
    state[width + 1] = state[width + 1] * old_share[0] + next[width + 1] * new_share[0];
  }

  void finish(int row, int count, float* out) const {
    const Vec scale = splat(1 / (*this)[row][width + 1]);
    for (int at = 0; at < count; at += kLanes) {
      store_some(out + at, count - at, load((*this)[row] + at) * scale);
    }
  }
};

}  // namespace
}  // namespace stoker
