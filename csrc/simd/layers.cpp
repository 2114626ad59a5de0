// The table of layer kernels. Compiled once for each instruction set, which STOKER_ISA names.
#include "attention.h"
#include "encoder_attention.h"
#include "gated_delta.h"
#include "mla.h"
#include "recurrent.h"
#include "rowwise.h"

namespace stoker {

namespace STOKER_ISA {
extern const LayerKernels layers;
const LayerKernels layers = {
    store_kv,           attend,           merge,         indexer_scores,
    attend_mla,         merge_mla,        causal_conv1d, linear_attention_step,
    causal_conv1d_silu, gated_delta_step, rms_norm,      layer_norm,
    l2_normalize,       activate,         add,           scale,
    apply_rope,         attend_encoder};
}  // namespace STOKER_ISA

}  // namespace stoker
