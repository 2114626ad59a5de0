// Compiled row programs, and the driver that divides their rows among threads.
#pragma once

#include "cpu_context.h"
#include "program_kernels.h"

namespace stoker {

// An operand's register numbers. If they form long runs, whole vectors are copied instead of
// single values.
class IndexArray {
 public:
  IndexArray(const int32_t* indices, int count);

  Operand operand() const;  // It points into this array.

 private:
  // One of the two is empty.
  std::vector<IndexRun> runs_;
  std::vector<int32_t> indices_;
};

struct Program {
  Program(std::vector<Instruction> instructions, int num_registers);

  std::vector<Instruction> instructions;
  int register_floats, buffer_floats;  // Each with kPanel to spare.
  size_t cost_per_row = 0;             // The number of values that the instructions go through.
};

void run_program(CpuContext& ctx, const Program* program, const std::vector<ProgramTensor>& inputs,
                 const std::vector<ProgramTensor>& outputs, int rows);

}  // namespace stoker
