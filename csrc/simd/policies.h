// Which weight policy this instruction set uses for each format.
#pragma once

#include "matmul_float.h"
#include "matmul_int.h"
#ifdef STOKER_AMX
#include "matmul_amx.h"
#endif

namespace stoker {
namespace {

template <bool Condition, class IfTrue, class IfFalse>
struct Choose {
  using Type = IfTrue;
};
template <class IfTrue, class IfFalse>
struct Choose<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};

// A few rows decode their weights in registers. More rows unpack each slice once, for all tiles.
constexpr int kFewRows = 4;
template <class F>
using FewRowWeights = IntegerWeights<F, kFewRows>;

#ifdef STOKER_AMX
constexpr bool kHasAmx = true;
using Bf16Weights = AmxBf16Weights;
template <class F>
using ManyRowWeights =
    typename Choose<F::groups == 1, AmxIntegerWeights<F>, IntegerWeights<F>>::Type;
#else
constexpr bool kHasAmx = false;
using Bf16Weights = FloatWeights<Dtype::bf16>;
template <class F>
using ManyRowWeights = IntegerWeights<F>;
INLINE void release_tiles() {}
#endif

// Whether bfloat16 weights are multiplied by bfloat16 activations.
constexpr bool kRoundsToBf16 = kHasBf16Dot || kHasAmx;

// Whether many rows convert 16-bit weights to float32 once for all tiles, since converting takes
// the ports that multiply. Most processors with only 16 registers are AMD's, which have others.
constexpr bool kWidensWeights = kRegisters == 32;
constexpr int kMinRowsToWiden = 17;

// int8 weights that came quantized.
using StoredInt8Blocks = Choose<kShortSums, WideInt8Blocks, Int8Blocks>::Type;

}  // namespace
}  // namespace stoker
