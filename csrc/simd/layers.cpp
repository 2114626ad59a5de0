// Compiled once for each instruction set, which STOKER_ISA names.
#include "attention.h"
#include "rowwise.h"

namespace stoker {

namespace STOKER_ISA {
extern const LayerKernels layers;
const LayerKernels layers = {store_in_cache, attend, merge, rms_norm, silu_mul, add, rotate};
}  // namespace STOKER_ISA

}  // namespace stoker
