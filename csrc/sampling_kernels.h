// The table of vector kernels over a row of logits.
#pragma once

#include "kernels.h"

namespace stoker {

struct SamplingKernels {
  // The largest value, or NaN if any value is NaN.
  float (*maximum)(const float* x, int count);
  // The sum of exp((x - shift) * scale). If `out` is set, the terms are written there.
  double (*exp_sum)(const float* x, int count, float shift, float scale, float* out);
};

}  // namespace stoker
