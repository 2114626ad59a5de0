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

template <Dtype From, Dtype To>
void pack_rows(const void* rows, int first, int count, const Matrix& into) {
  constexpr int pack = pack_of(To);
  const auto* source = static_cast<const typename Scalar<From>::Stored*>(rows);
  auto* target = row_of<To>(into, first);
  // Rows are the inner loop, so that each line of the target is written whole.
  for (int i = 0; i < into.inputs; i += pack, target += kGroup * pack) {
    for (int row = 0; row < count; ++row) {
      const auto* from = source + size_t(row) * into.inputs + i;
      if constexpr (From == To) {
        __builtin_memcpy(target + row * pack, from, pack * sizeof *from);
      } else {
        for (int j = 0; j < pack; ++j) {
          target[row * pack + j] = Scalar<To>::narrow(Scalar<From>::widen(from[j]));
        }
      }
    }
  }
}

// One panel's rows as [input][lane] floats, padded with zeros to whole blocks.
template <Dtype From>
void transpose_rows(const void* rows, int first, int count, int inputs, float* columns) {
  const auto* source = static_cast<const typename Scalar<From>::Stored*>(rows);
  std::fill_n(columns, size_t(round_up(inputs, kBlock)) * kPanel, 0.0f);
  for (int i = 0; i < inputs; ++i) {
    for (int row = 0; row < count; ++row) {
      columns[i * kPanel + first % kPanel + row] =
          Scalar<From>::widen(source[size_t(row) * inputs + i]);
    }
  }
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
