// Compiled once for each instruction set, which STOKER_ISA names.
#include "../sampling_kernels.h"
#include "vec.h"

namespace stoker {
namespace {

float maximum(const float* x, int count) {
  Vec tops = splat(-kInfinity);
  Ints unordered{};
  each_vector(count, [&](int at, int n) INLINED {
    const Vec v = load_some(x + at, n, -kInfinity);
    tops = larger(v, tops);
    unordered |= v != v;
  });
  return max_of(unordered ? splat(1) : Vec{}) > 0 ? __builtin_nanf("") : max_of(tops);
}

double exp_sum(const float* x, int count, float shift, float scale, float* out) {
  // Short runs in float and a total in double keep the error of a long vocabulary small.
  constexpr int kRun = 1024;
  double total = 0;
  for (int first = 0; first < count; first += kRun) {
    Vec sum{};
    each_vector(min(kRun, count - first), [&](int at, int n) INLINED {
      const Vec term = exp2((load_some(x + first + at, n, -kInfinity) - shift) * (scale * kLog2e));
      if (out) store_some(out + first + at, n, term);
      sum += term;
    });
    total += sum_of(sum);
  }
  return total;
}

}  // namespace

namespace STOKER_ISA {
extern const SamplingKernels sampling;
const SamplingKernels sampling = {maximum, exp_sum};
}  // namespace STOKER_ISA

}  // namespace stoker
