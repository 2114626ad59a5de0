// The interpreter of row programs. Compiled once for each instruction set, which STOKER_ISA names.
//
// Registers and operand buffers have a vector to spare at their ends, so an instruction's last
// vector is read whole, and only its write is masked.
#include "../program_kernels.h"
#include "vec_math.h"

namespace stoker {
namespace {

// An operand's values. They are consecutive in memory, or else one vector that repeats.
struct Values {
  const float* data;
  size_t step;  // 1, or 0 to repeat.

  float operator[](int j) const { return data[j * step]; }
  Vec vector(int at) const { return load(data + at * step); }
};

INLINE Values repeat(float value, float* buffer) {
  store(buffer, splat(value));
  return {buffer, 0};
}

// A run may write past its end, where the next run then begins.
void copy_runs(const IndexRun* run, const float* registers, int size, float* out) {
  for (const float* end = out + size; out < end; out += run->length, ++run) {
    const float* from = registers + run->start;
    const int length = run->length;
    if (run->repeats) {
      const Vec value = splat(*from);
      for (int at = 0; at < length; at += kLanes) store(out + at, value);
    } else {
      for (int at = 0; at < length; at += kLanes) store(out + at, load(from + at));
    }
  }
}

// Finds an operand's values, and collects them in `buffer` unless they are consecutive registers.
Values read_operand(const Operand& operand, const float* registers, int size, float* buffer) {
  switch (operand.kind) {
    case Operand::Kind::contiguous:
      return {registers + operand.start, 1};
    case Operand::Kind::broadcast:
      return repeat(registers[operand.start], buffer);
    case Operand::Kind::constant:
      return repeat(operand.value, buffer);
    case Operand::Kind::runs:
      copy_runs(operand.runs, registers, size, buffer);
      break;
    case Operand::Kind::gather:
      for (int j = 0; j < size; ++j) buffer[j] = registers[operand.indices[j]];
      break;
  }
  return {buffer, 1};
}

// out[j] = function(operands[j]...), a vector at a time.
template <class Function, class... Operands>
INLINE void map(float* out, int size, Function function, Operands... operands) {
  for_each_vector(size, [&](int at, int n) INLINE_LAMBDA {
    const Vec result = function(operands.vector(at)...);
    store(out + at, n == kLanes ? result : lane_indices() < n ? result : load(out + at));
  });
}

// Combines each group of values, in an order that depends only on the group's size.
template <class Combine>
INLINE void reduce(Values a, int groups, int group_size, float identity, Combine combine,
                   float* out) {
  for (int group = 0; group < groups; ++group) {
    Vec total = splat(identity);
    for_each_vector(group_size, [&](int at, int n) INLINE_LAMBDA {
      const Vec v = a.vector(group * group_size + at);
      total = combine(total, n == kLanes ? v : lane_indices() < n ? v : splat(identity));
    });
    out[group] = reduce_lanes(total, combine);
  }
}

// An insertion sort that keeps the `count` best. NaN ranks highest, as in torch.
void topk(Values a, int first, int group_size, int count, float* out) {
  const auto outranks = [&](float value, float index) {
    const float other = a[first + int(index)];
    return value > other || (value != value && other == other);
  };
  for (int i = 0; i < group_size; ++i) {
    const float value = a[first + i];
    int place = min(i, count);
    for (; place > 0 && outranks(value, out[place - 1]); --place) {
      if (place < count) out[place] = out[place - 1];
    }
    if (place < count) out[place] = i;
  }
}

template <class T>
INLINE void take_range(const T* table, int count, Values indices, int first, int last, float* out) {
  for (int j = first; j < last; ++j) {
    const float index = indices[j];
    out[j] = table[index >= count ? count - 1 : index > 0 ? int(index) : 0];
  }
}

// Consecutive indices, as of an expert's bias, are read a vector at a time.
void take(const float* table, int count, Values indices, int size, float* out) {
  const Vec steps = __builtin_convertvector(lane_indices(), Vec);
  for_each_vector(size, [&](int at, int n) INLINE_LAMBDA {
    const float first = indices[at];
    if (n == kLanes && first >= 0 && first <= count - kLanes) {
      const Vec run = steps + float(int(first));
      if (reduce_max(indices.vector(at) == run ? Vec{} : splat(1)) == 0) {
        return store(out + at, load(table + int(first)));
      }
    }
    take_range(table, count, indices, at, at + n, out);
  });
}

void load_row(const ProgramTensor& input, int row, int column, int size, float* out) {
  const auto* from = static_cast<const int32_t*>(input.data) + row * input.stride + column;
  if (input.is_int32) {
    for (int j = 0; j < size; ++j) out[j] = from[j];
  } else {
    __builtin_memcpy(out, from, size * sizeof(float));
  }
}

void store_row(Values a, int size, const ProgramTensor& output, int row) {
  if (output.is_int32) {
    int32_t* to = static_cast<int32_t*>(output.data) + row * output.stride;
    for (int j = 0; j < size; ++j) to[j] = __builtin_fabsf(a[j]) < 0x1p31f ? int(a[j]) : INT32_MIN;
  } else {
    float* to = static_cast<float*>(output.data) + row * output.stride;
    for_each_vector(size,
                    [&](int at, int n) INLINE_LAMBDA { store_partial(to + at, n, a.vector(at)); });
  }
}

void execute(const Instruction& instruction, const ProgramArgs& args, int row, float* registers,
             float* buffers) {
  const int size = instruction.size, argument = instruction.argument, count = instruction.count;
  float* out = registers + instruction.out;
  const auto operand = [&](int i) INLINE_LAMBDA {
    return read_operand(instruction.operands[i], registers, instruction.operand_size,
                        buffers + size_t(i) * args.buffer_floats);
  };
  const auto unary = [&](auto function) INLINE_LAMBDA { map(out, size, function, operand(0)); };
  const auto binary = [&](auto function)
                          INLINE_LAMBDA { map(out, size, function, operand(0), operand(1)); };
  const auto scalar = [&](auto function) INLINE_LAMBDA {
    const Values a = operand(0);
    for (int j = 0; j < size; ++j) out[j] = function(a[j]);
  };
  const auto add = [](Vec a, Vec b) INLINE_LAMBDA { return a + b; };
  const auto maximum = [](Vec a, Vec b) INLINE_LAMBDA { return max_keep_nan(a, b); };

  switch (instruction.opcode) {
    case Opcode::load:
      return load_row(args.inputs[argument], row, instruction.operands[0].start, size, out);
    case Opcode::store:
      return store_row(operand(0), size, args.outputs[argument], row);
    case Opcode::copy:
      return unary([](Vec a) INLINE_LAMBDA { return a; });
    case Opcode::abs:
      return unary([](Vec a) INLINE_LAMBDA { return abs(a); });
    case Opcode::floor:
      return unary([](Vec a) INLINE_LAMBDA { return floor(a); });
    case Opcode::sqrt:
      return unary([](Vec a) INLINE_LAMBDA { return sqrt(a); });
    case Opcode::exp:
      return unary([](Vec a) INLINE_LAMBDA { return exp(a); });
    case Opcode::log:
      return unary([](Vec a) INLINE_LAMBDA { return log(a); });
    case Opcode::tanh:
      return unary([](Vec a) INLINE_LAMBDA { return tanh(a); });
    case Opcode::sigmoid:
      return unary([](Vec a) INLINE_LAMBDA { return sigmoid(a); });
    case Opcode::softplus:
      return unary([](Vec a) INLINE_LAMBDA { return softplus(a); });
    case Opcode::erf:
      return unary([](Vec a) INLINE_LAMBDA { return erf(a); });
    case Opcode::sin:
      return scalar([](float a) { return __builtin_sinf(a); });
    case Opcode::cos:
      return scalar([](float a) { return __builtin_cosf(a); });
    case Opcode::add:
      return binary(add);
    case Opcode::sub:
      return binary([](Vec a, Vec b) INLINE_LAMBDA { return a - b; });
    case Opcode::mul:
      return binary([](Vec a, Vec b) INLINE_LAMBDA { return a * b; });
    case Opcode::div:
      return binary([](Vec a, Vec b) INLINE_LAMBDA { return a / b; });
    case Opcode::max:
      return binary(maximum);
    case Opcode::min:
      return binary([](Vec a, Vec b) INLINE_LAMBDA { return min_keep_nan(a, b); });
    case Opcode::less:
      return binary([](Vec a, Vec b) INLINE_LAMBDA { return a < b ? splat(1) : Vec{}; });
    case Opcode::equal:
      return binary([](Vec a, Vec b) INLINE_LAMBDA { return a == b ? splat(1) : Vec{}; });
    case Opcode::where:
      return map(
          out, size, [](Vec a, Vec b, Vec c) INLINE_LAMBDA { return a != 0.0f ? b : c; },
          operand(0), operand(1), operand(2));
    case Opcode::reduce_sum:
      return reduce(operand(0), size, argument, 0, add, out);
    case Opcode::reduce_max:
      return reduce(operand(0), size, argument, -kInfinity, maximum, out);
    case Opcode::topk: {
      const Values a = operand(0);
      for (int group = 0; group < size / count; ++group) {
        topk(a, group * argument, argument, count, out + group * count);
      }
      return;
    }
    case Opcode::take:
      return take(registers + argument, count, operand(0), size, out);
    case Opcode::lookup: {
      const ProgramTensor& table = args.inputs[argument];
      if (table.is_int32) {
        return take_range(static_cast<int32_t*>(table.data), count, operand(0), 0, size, out);
      }
      return take(static_cast<float*>(table.data), count, operand(0), size, out);
    }
  }
}

void run_row(const ProgramArgs& args, int row, float* registers, float* buffers) {
  for (int i = 0; i < args.num_instructions; ++i) {
    execute(args.instructions[i], args, row, registers, buffers);
  }
}

}  // namespace

namespace STOKER_ISA {
extern const ProgramKernels program;
const ProgramKernels program = {run_row};
}  // namespace STOKER_ISA

}  // namespace stoker
