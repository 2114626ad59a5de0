// The vector kernels over a row of logits.
#pragma once

#include "kernels.h"

namespace stoker {

struct SamplingKernels {
  // NaN if any value is.
  float (*maximum)(const float* x, int count);
  // Sums exp((x - shift) * scale), and keeps the terms if `out` is set.
  double (*exp_sum)(const float* x, int count, float shift, float scale, float* out);
};

}  // namespace stoker
