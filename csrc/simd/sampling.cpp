// The sampler's vector kernels. Compiled once for each instruction set, which STOKER_ISA names.
#include "../sampling_kernels.h"
#include "vec.h"

namespace stoker {
namespace {

float maximum(const float* x, int count) {
  Vec maxima = splat(-kInfinity);
  Ints is_nan{};
  for_each_vector(count, [&](int at, int n) INLINE_LAMBDA {
    const Vec v = load_partial(x + at, n, -kInfinity);
    maxima = max_skip_nan(v, maxima);
    is_nan |= v != v;
  });
  return reduce_max(is_nan ? splat(1) : Vec{}) > 0 ? __builtin_nanf("") : reduce_max(maxima);
}

double exp_sum(const float* x, int count, float shift, float scale, float* out) {
  // Summing short runs in float and their total in double keeps the error small for a large
  // vocabulary.
  constexpr int kRun = 1024;
  double total = 0;
  for (int first = 0; first < count; first += kRun) {
    Vec sum{};
    for_each_vector(min(kRun, count - first), [&](int at, int n) INLINE_LAMBDA {
      const Vec term =
          exp2((load_partial(x + first + at, n, -kInfinity) - shift) * (scale * kLog2e));
      if (out) store_partial(out + first + at, n, term);
      sum += term;
    });
    total += reduce_sum(sum);
  }
  return total;
}

}  // namespace

namespace STOKER_ISA {
extern const SamplingKernels sampling;
const SamplingKernels sampling = {maximum, exp_sum};
}  // namespace STOKER_ISA

}  // namespace stoker
