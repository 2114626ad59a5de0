// Packed matrices: filling them, looking rows up in them, and multiplying by them.
#pragma once

#include "cpu.h"
#include "matrix_kernels.h"

namespace stoker {

void pack(Cpu& cpu, const void* rows, Dtype type, int first, int count, const Matrix& into);
void embed(Cpu& cpu, const Matrix& table, const int32_t* ids, Rows out);
void linear(Cpu& cpu, Rows x, const Matrix& weight, const float* bias, float* out);

}  // namespace stoker
