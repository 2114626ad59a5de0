// The table of matmul kernels. Compiled once for each instruction set, which STOKER_ISA names.
#include "matmul.h"

#include "quantize.h"

namespace stoker {

namespace STOKER_ISA {
extern const MatmulKernels matmul;
const MatmulKernels matmul = {
    quantize,      kHasByteLookup ? compress : nullptr, read_compressed_row, a_words, prepare_a,
    stoker::matmul};
}  // namespace STOKER_ISA

}  // namespace stoker
