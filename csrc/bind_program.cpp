// Python bindings for row programs.
#include "binding.h"
#include "program.h"

namespace stoker {
namespace {

using TensorTuple = std::tuple<Address, size_t, bool>;  // The fields of a ProgramTensor.

std::vector<ProgramTensor> program_tensors(const std::vector<TensorTuple>& tuples) {
  std::vector<ProgramTensor> tensors;
  tensors.reserve(tuples.size());
  for (const auto& [address, stride, is_int32] : tuples) {
    tensors.push_back({pointer<void>(address), stride, is_int32});
  }
  return tensors;
}

void bind_opcodes(nb::module_& m) {
  nb::enum_<Opcode>(m, "Opcode")
      .value("LOAD", Opcode::load)
      .value("STORE", Opcode::store)
      .value("COPY", Opcode::copy)
      .value("ABS", Opcode::abs)
      .value("FLOOR", Opcode::floor)
      .value("SQRT", Opcode::sqrt)
      .value("EXP", Opcode::exp)
      .value("LOG", Opcode::log)
      .value("TANH", Opcode::tanh)
      .value("SIGMOID", Opcode::sigmoid)
      .value("SOFTPLUS", Opcode::softplus)
      .value("ERF", Opcode::erf)
      .value("SIN", Opcode::sin)
      .value("COS", Opcode::cos)
      .value("ADD", Opcode::add)
      .value("SUB", Opcode::sub)
      .value("MUL", Opcode::mul)
      .value("DIV", Opcode::div)
      .value("MAX", Opcode::max)
      .value("MIN", Opcode::min)
      .value("LESS", Opcode::less)
      .value("EQUAL", Opcode::equal)
      .value("WHERE", Opcode::where)
      .value("REDUCE_SUM", Opcode::reduce_sum)
      .value("REDUCE_MAX", Opcode::reduce_max)
      .value("TOPK", Opcode::topk)
      .value("TAKE", Opcode::take)
      .value("LOOKUP", Opcode::lookup);
}

}  // namespace

void bind_program(nb::module_& m, nb::class_<Dispatcher>& dispatcher) {
  bind_opcodes(m);
  nb::class_<Operand>(m, "Operand")
      .def_static("contiguous", [](int start) { return Operand{Operand::Kind::contiguous, start}; })
      .def_static("broadcast", [](int start) { return Operand{Operand::Kind::broadcast, start}; })
      .def_static("constant",
                  [](float value) { return Operand{Operand::Kind::constant, 0, value}; });
  nb::class_<IndexArray>(m, "IndexArray")
      .def("__init__", [](IndexArray* self, Address indices,
                          int count) { new (self) IndexArray(pointer<int32_t>(indices), count); })
      .def("operand", &IndexArray::operand);
  nb::class_<Instruction>(m, "Instruction")
      .def("__init__", [](Instruction* self, Opcode opcode, int out, int size, int operand_size,
                          int argument, int count, const std::vector<Operand>& operands) {
        new (self) Instruction{opcode, out, size, operand_size, argument, count, {}};
        std::copy(operands.begin(), operands.end(), self->operands);
      });
  nb::class_<Program>(m, "Program").def(nb::init<std::vector<Instruction>, int>());
  dispatcher.def("run_program", [](Dispatcher& self, const Program* program,
                                   const std::vector<TensorTuple>& inputs,
                                   const std::vector<TensorTuple>& outputs, int rows) {
    self.launch(run_program, program, program_tensors(inputs), program_tensors(outputs), rows);
  });
}

}  // namespace stoker
