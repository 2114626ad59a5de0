#include "program.h"

namespace stoker {
namespace {

constexpr int kMinMeanRunLength = 4;  // Below this, a gather of single values is as fast.
// A task goes through about this many values, which repays handing it to another thread.
constexpr size_t kTaskValues = 32768;

std::vector<IndexRun> find_runs(const int32_t* indices, int count) {
  std::vector<IndexRun> runs;
  for (int first = 0, end; first < count; first = end) {
    const bool repeats = first + 1 < count && indices[first + 1] == indices[first];
    const int step = repeats ? 0 : 1;
    end = first + 1;
    while (end < count && indices[end] == indices[end - 1] + step) ++end;
    runs.push_back({indices[first], end - first, repeats});
  }
  return runs;
}

}  // namespace

IndexArray::IndexArray(const int32_t* indices, int count) {
  std::vector<IndexRun> runs = find_runs(indices, count);
  if (int(runs.size()) <= count / kMinMeanRunLength) {
    runs_ = std::move(runs);
  } else {
    indices_.assign(indices, indices + count);
  }
}

Operand IndexArray::operand() const {
  if (runs_.empty()) return {Operand::Kind::gather, 0, 0, nullptr, indices_.data()};
  if (runs_.size() > 1) return {Operand::Kind::runs, 0, 0, runs_.data()};
  return {runs_[0].repeats ? Operand::Kind::broadcast : Operand::Kind::contiguous, runs_[0].start};
}

Program::Program(std::vector<Instruction> list, int num_registers)
    : instructions(std::move(list)), register_floats(round_up(num_registers, kPanel) + kPanel) {
  int longest = 0;
  for (const Instruction& instruction : instructions) {
    cost_per_row += instruction.operand_size;
    longest = std::max(longest, instruction.operand_size);
  }
  buffer_floats = round_up(longest, kPanel) + kPanel;
}

void run_program(CpuContext& ctx, const Program* program, const std::vector<ProgramTensor>& inputs,
                 const std::vector<ProgramTensor>& outputs, int rows) {
  const ProgramArgs args{program->instructions.data(), int(program->instructions.size()),
                         inputs.data(), outputs.data(), program->buffer_floats};
  const size_t floats = program->register_floats + size_t(kMaxOperands) * program->buffer_floats;
  const int rows_per_task = kTaskValues / (program->cost_per_row + 1) + 1;
  ctx.pool.run(ceil_div(rows, rows_per_task), [&](int task, int thread) {
    float* registers = ctx.thread_scratch[thread].floats(floats);
    for (int row = task * rows_per_task; row < std::min(rows, (task + 1) * rows_per_task); ++row) {
      ctx.kernels.program.run_row(args, row, registers, registers + program->register_floats);
    }
  });
}

}  // namespace stoker
