// Compiled once for each instruction set, which STOKER_ISA names.
#include "attention.h"
#include "delta.h"
#include "latent.h"
#include "rowwise.h"

namespace stoker {

namespace STOKER_ISA {
extern const LayerKernels layers;
const LayerKernels layers = {store_in_cache, attend,   merge,      index,    attend_latent,
                             merge_latent,   convolve, delta_step, rms_norm, layer_norm,
                             normalise,      activate, add,        scale,    rotate};
}  // namespace STOKER_ISA

}  // namespace stoker
