// Compiled once for each instruction set, which STOKER_ISA names.
#include "matmul.h"
#include "quantize.h"

namespace stoker {

namespace STOKER_ISA {
extern const MatrixKernels matrices;
const MatrixKernels matrices = {quantize, left_words, prepare_left, matmul};
}  // namespace STOKER_ISA

}  // namespace stoker
