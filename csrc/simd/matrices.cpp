// Compiled once for each instruction set, which STOKER_ISA names.
#include "matmul.h"
#include "quantize.h"
#include "tall.h"

namespace stoker {

namespace STOKER_ISA {
extern const MatrixKernels matrices;
const MatrixKernels matrices = {quantize, left_words, prepare_left,
                                matmul,   weave,      kTall ? matmul_tall : nullptr};
}  // namespace STOKER_ISA

}  // namespace stoker
