// Compiled once for each instruction set, with STOKER_TABLE naming the result.
#include "attention.h"
#include "matmul.h"
#include "quantize.h"
#include "rowwise.h"

namespace stoker {

extern const Kernels STOKER_TABLE;
const Kernels STOKER_TABLE = {
    quantize, left_words, prepare_left, matmul, store_in_cache, attend,  merge,
    rms_norm, silu_mul,   add,          rotate, maximum,        exp_sum,
};

}  // namespace stoker
