// The table of matmul kernels. Compiled once for each instruction set, which STOKER_ISA names.
#include "matmul.h"

#include "matmul_12row.h"
#include "quantize.h"

namespace stoker {

namespace STOKER_ISA {
extern const MatmulKernels matmul;
const MatmulKernels matmul = {quantize,
                              kHasByteLookup ? compress : nullptr,
                              read_compressed_row,
                              a_words,
                              prepare_a,
                              stoker::matmul,
                              pack_a,
                              kUse12RowKernel ? matmul_12row : nullptr};
}  // namespace STOKER_ISA

}  // namespace stoker
