#include "matrices.h"

#include "scalar.h"

namespace stoker {
namespace {

// Input `i` of the row lies at `[i / pack * kGroup * pack + i % pack]`.
template <Dtype D>
auto* row_of(const Matrix& matrix, int row) {
  return reinterpret_cast<typename Scalar<D>::Stored*>(group_at(matrix, row / kGroup)) +
         row % kGroup * pack_of(D);
}

// Calls `body(row, input)` in squares. Rows often lie a power of two apart, and so would evict one
// another from the cache if each gave only one value at a time.
template <int Step, class Body>
void in_squares(int rows, int inputs, Body body) {
  const int whole = inputs / kBlock * kBlock;
  for (int first = 0; first < whole; first += kBlock) {
    for (int row = 0; row < rows; ++row) {
#pragma GCC unroll 32
      for (int i = 0; i < kBlock; i += Step) body(size_t(row), size_t(first) + i);
    }
  }
  for (int row = 0; row < rows; ++row) {
    for (int i = whole; i < inputs; i += Step) body(size_t(row), size_t(i));
  }
}

template <Dtype From, Dtype To>
void pack_rows(const void* rows, int first, int count, const Matrix& into) {
  constexpr int pack = pack_of(To);
  const auto* source = static_cast<const typename Scalar<From>::Stored*>(rows);
  auto* target = row_of<To>(into, first);
  in_squares<pack>(count, into.inputs, [=, inputs = into.inputs](size_t row, size_t i) {
    const auto* from = source + row * inputs + i;
    auto* to = target + i * kGroup + row * pack;
    if constexpr (From == To) {
      __builtin_memcpy(to, from, pack * sizeof *from);
    } else {
      for (int j = 0; j < pack; ++j) to[j] = Scalar<To>::narrow(Scalar<From>::widen(from[j]));
    }
  });
}

// One panel's rows as [input][lane] floats, padded with zeros to whole blocks.
template <Dtype From>
void transpose_rows(const void* rows, int first, int count, int inputs, float* columns) {
  const auto* source = static_cast<const typename Scalar<From>::Stored*>(rows);
  const size_t filled = count == kPanel ? inputs : 0;
  std::fill(columns + filled * kPanel, columns + size_t(round_up(inputs, kBlock)) * kPanel, 0.0f);
  in_squares<1>(count, inputs, [=, lanes = columns + first % kPanel](size_t row, size_t i) {
    lanes[i * kPanel + row] = Scalar<From>::widen(source[row * inputs + i]);
  });
}

void dequantize_row(const Matrix& matrix, int row, float* out) {
  const char* group = group_at(matrix, row / kGroup);
  const int channel = row % kGroup;
  const float scale = reinterpret_cast<const float*>(group)[channel];
  for (int i = 0; i < matrix.inputs; ++i) {
    const char* block = group + 4 * kGroup + size_t(i / kBlock) * block_bytes(matrix.bits);
    const int word = i % kBlock / (32 / matrix.bits);
    const int byte = uint8_t(block[4 * (word * kGroup + channel) + i % 4]);
    if (matrix.bits == 8) {
      out[i] = scale * (byte - 128);
    } else {
      const auto* extras = reinterpret_cast<const int8_t*>(block) + 16 * kGroup + channel;
      const int level = (byte >> (i & 4) & 15) - 8;
      out[i] = scale * ((extras[0] + 128) * level + extras[kGroup] * kOffsetUnit);
    }
  }
}

void read_row(const Matrix& matrix, int row, float* out) {
  if (matrix.coding.span) return decode_row(matrix, row, out);
  if (matrix.bits) return dequantize_row(matrix, row, out);
  with_dtype(matrix.type, [&](auto type) {
    constexpr Dtype D = decltype(type)::value;
    constexpr int pack = pack_of(D);
    const auto* from = row_of<D>(matrix, row);
    for (int i = 0; i < matrix.inputs; ++i) {
      out[i] = Scalar<D>::widen(from[i / pack * kGroup * pack + i % pack]);
    }
  });
}

void linear_tall(Cpu& cpu, Rows x, const Matrix& weight, const float* bias, float* out) {
  const MatrixKernels& kernels = cpu.kernels.matrices;
  const int tiles = ceil_div(x.count, kTallRows), blocks = ceil_div(tiles, kMatmulRows / kTallRows);
  std::vector<int> starts(tiles + 1);
  for (int tile = 0; tile <= tiles; ++tile) starts[tile] = int64_t(x.count) * tile / tiles;
  const size_t stride = x.width;
  float* woven = cpu.shared.floats(x.count * stride);
  cpu.pool.run(tiles, [&](int tile, int) {
    const int row = starts[tile];
    kernels.weave(x[row], x.stride, starts[tile + 1] - row, x.width, woven + row * stride);
  });
  // A task's groups share each slice of the rows while it is near, if that leaves enough tasks.
  const int groups = ceil_div(weight.outputs, kGroup);
  const int each = std::clamp(blocks * groups / (16 * cpu.pool.size()), 1, 4);
  const int runs = ceil_div(groups, each);
  cpu.pool.run(blocks * runs, [&](int i, int thread) {
    const int first = i / runs * tiles / blocks, last = (i / runs + 1) * tiles / blocks;
    const int group = i % runs * each;
    kernels.matmul_tall({woven, stride, weight, bias, out},
                        {&starts[first], last - first, group, std::min(each, groups - group)},
                        cpu.scratch[thread].floats(each * kMatmulRows * kGroup));
  });
}

}  // namespace

void pack(const Kernels& kernels, const void* rows, Dtype type, int first, int count,
          const Matrix& into) {
  const size_t values = size_t(round_up(into.inputs, kBlock)) * kPanel;
  Scratch scratch;
  for (int start = first, stop; start < first + count; start = stop) {
    stop = std::min(first + count, (start / kPanel + 1) * kPanel);
    const char* source =
        static_cast<const char*>(rows) + size_t(start - first) * into.inputs * bytes_of(type);
    with_dtype(type, [&](auto from) {
      if (into.bits) {
        float* columns = scratch.floats(values + 2 * values / kBlock);
        transpose_rows<decltype(from)::value>(source, start, stop - start, into.inputs, columns);
        return kernels.matrices.quantize(columns, start, stop - start, into, columns + values);
      }
      with_dtype(into.type, [&](auto to) {
        pack_rows<decltype(from)::value, decltype(to)::value>(source, start, stop - start, into);
      });
    });
  }
}

void embed(Cpu& cpu, const Matrix& table, const int32_t* ids, int lowest, Rows out) {
  cpu.each_row(out.count, (table.bits ? 8 : 1) * out.width, [&](int row) {
    const int id = ids[row] - lowest;
    if (id >= 0 && id < table.outputs) return read_row(holder_of(table, id), id, out[row]);
    std::fill_n(out[row], out.width, 0.0f);
  });
}

void linear(Cpu& cpu, Rows x, const Matrix& weight, const float* bias, float* out) {
  const bool plain = !weight.bits && !weight.pieces && weight.type == Dtype::bf16;
  const bool tall = x.count > 2 * kTallRows && x.width % kStitch == 0;
  if (plain && tall && cpu.kernels.matrices.matmul_tall) {
    return linear_tall(cpu, x, weight, bias, out);
  }
  Matmul job{x.data, x.stride, weight, bias, out};
  if (const int words = cpu.kernels.matrices.left_words(weight)) {
    // An odd number of cache lines, so that a tile's rows fall in different sets of the cache.
    const size_t stride = (ceil_div(words, kPanel) | 1) * kPanel;
    float* left = cpu.shared.floats(x.count * stride);
    cpu.each_row(x.count, x.width, [&](int row) {
      cpu.kernels.matrices.prepare_left(weight, x[row], left + row * stride);
    });
    job.x = left;
    job.x_stride = stride;
  }
  const int groups = ceil_div(weight.outputs, kGroup), blocks = ceil_div(x.count, kMatmulRows);
  const int block_rows = blocks ? round_up(ceil_div(x.count, blocks), kTileRows) : 0;
  cpu.pool.run(blocks * groups, [&](int task, int) {
    const int first = task / groups * block_rows, rows = std::min(block_rows, x.count - first);
    if (rows > 0) cpu.kernels.matrices.matmul(job, first, rows, task % groups);
  });
}

}  // namespace stoker
