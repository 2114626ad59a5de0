// The encoding of row programs, and the table with their interpreter. ops/interface/program.py
// documents what each instruction computes.
#pragma once

#include "kernels.h"

namespace stoker {

// clang-format off
enum class Opcode : int {
  load, store, copy,
  abs, floor, sqrt, exp, log, tanh, sigmoid, softplus, erf, sin, cos,
  add, sub, mul, div, max, min, less, equal, where,
  reduce_sum, reduce_max, topk,
  take, lookup,
};
// clang-format on

constexpr int kMaxOperands = 3;

// A part of an index array: consecutive registers from `start` on, or that one register repeated.
struct IndexRun {
  int start, length;
  bool repeats;
};

struct Operand {
  enum class Kind : int { contiguous, broadcast, constant, runs, gather };

  Kind kind = Kind::constant;
  int start = 0;                     // For `contiguous` and `broadcast`.
  float value = 0;                   // For `constant`.
  const IndexRun* runs = nullptr;    // For `runs`.
  const int32_t* indices = nullptr;  // For `gather`.
};

struct Instruction {
  Opcode opcode;
  int out, size, operand_size, argument, count;
  Operand operands[kMaxOperands];
};

// An input or an output. An input whose one row serves for every row has a stride of 0.
struct ProgramTensor {
  void* data;
  size_t stride;  // In 32-bit values.
  bool is_int32;  // Or else float32.
};

struct ProgramArgs {
  const Instruction* instructions;
  int num_instructions;
  const ProgramTensor *inputs, *outputs;
  int buffer_floats;  // Of one operand's buffer, which has kPanel floats to spare.
};

struct ProgramKernels {
  // Runs a program on one row. `registers` has kPanel floats to spare at its end, and `buffers`
  // holds kMaxOperands operand buffers.
  void (*run_row)(const ProgramArgs&, int row, float* registers, float* buffers);
};

}  // namespace stoker
