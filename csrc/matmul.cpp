#include "matmul.h"

#include "scalar.h"

namespace stoker {
namespace {

// The start of one output's weights. Input `i` is at
// `[i / interleave * kBlockN * interleave + i % interleave]`.
template <Dtype D>
auto* row_of(const PackedMatrix& matrix, int row) {
  return reinterpret_cast<typename Scalar<D>::Stored*>(n_block_at(matrix, row / kBlockN)) +
         row % kBlockN * k_interleave(D);
}

// Calls `body(row, input)` in cache-blocked order. Rows are often a power of two apart, and would
// evict one another from the cache if they were read one value at a time.
template <int Step, class Body>
void for_each_blocked(int rows, int inputs, Body body) {
  const int blocked_inputs = inputs / kQuantBlock * kQuantBlock;
  for (int first = 0; first < blocked_inputs; first += kQuantBlock) {
    for (int row = 0; row < rows; ++row) {
#pragma GCC unroll 32
      for (int i = 0; i < kQuantBlock; i += Step) body(size_t(row), size_t(first) + i);
    }
  }
  for (int row = 0; row < rows; ++row) {
    for (int i = blocked_inputs; i < inputs; i += Step) body(size_t(row), size_t(i));
  }
}

template <Dtype From, Dtype To>
void pack_rows(const void* rows, int first, int count, const PackedMatrix& into) {
  constexpr int interleave = k_interleave(To);
  const auto* source = static_cast<const typename Scalar<From>::Stored*>(rows);
  auto* target = row_of<To>(into, first);
  for_each_blocked<interleave>(count, into.inputs, [=, inputs = into.inputs](size_t row, size_t i) {
    const auto* from = source + row * inputs + i;
    auto* to = target + i * kBlockN + row * interleave;
    if constexpr (From == To) {
      __builtin_memcpy(to, from, interleave * sizeof *from);
    } else {
      for (int j = 0; j < interleave; ++j) {
        to[j] = Scalar<To>::from_float(Scalar<From>::to_float(from[j]));
      }
    }
  });
}

// Transposes one panel's rows to [input][lane] floats, zero-padded to whole quant blocks.
template <Dtype From>
void transpose_rows(const void* rows, int first, int count, int inputs, float* columns) {
  const auto* source = static_cast<const typename Scalar<From>::Stored*>(rows);
  const size_t filled = count == kPanel ? inputs : 0;
  std::fill(columns + filled * kPanel, columns + size_t(round_up(inputs, kQuantBlock)) * kPanel,
            0.0f);
  for_each_blocked<1>(count, inputs, [=, lanes = columns + first % kPanel](size_t row, size_t i) {
    lanes[i * kPanel + row] = Scalar<From>::to_float(source[row * inputs + i]);
  });
}

// Dequantizes one row of a matrix that was quantized while loading.
void dequantize_row(const PackedMatrix& matrix, int row, float* out) {
  const char* n_block = n_block_at(matrix, row / kBlockN);
  const int channel = row % kBlockN;
  const float scale = reinterpret_cast<const float*>(n_block)[channel];
  for (int i = 0; i < matrix.inputs; ++i) {
    const char* block = n_block + 4 * kBlockN + size_t(i / kQuantBlock) * block_bytes(matrix.bits);
    const auto byte_of = [&](int word) {
      return uint8_t(block[4 * (word * kBlockN + channel) + i % 4]);
    };
    const int four = i % kQuantBlock / 4;
    if (matrix.bits == 8) {
      out[i] = scale * (byte_of(four) - 128);
      continue;
    }
    int q = (byte_of(four / 2) >> (i & 4) & 15) - (1 << (matrix.bits - 1));
    if (matrix.bits == 5) q += (byte_of(4) >> four & 1) << 4;
    const auto* steps = reinterpret_cast<const int8_t*>(block) + qweight_bytes(matrix.bits);
    const int step = uint8_t(steps[channel]), offset = steps[kBlockN + channel];
    out[i] = scale * (step * q + offset * offset_unit(matrix.bits));
  }
}

void read_row(const MatmulKernels& kernels, const PackedMatrix& matrix, int row, float* out) {
  if (matrix.n_block_offsets) return kernels.read_compressed_row(matrix, row, out);
  if (matrix.spec.fp4 != Fp4::none) return dequantize_fp4_row(matrix, row, out);
  if (matrix.spec.group_size) return dequantize_groupwise_row(matrix, row, out);
  if (matrix.bits) return dequantize_row(matrix, row, out);
  dispatch_dtype(matrix.type, [&](auto type) {
    constexpr Dtype D = decltype(type)::value;
    constexpr int interleave = k_interleave(D);
    const auto* from = row_of<D>(matrix, row);
    for (int i = 0; i < matrix.inputs; ++i) {
      out[i] = Scalar<D>::to_float(from[i / interleave * kBlockN * interleave + i % interleave]);
    }
  });
}

// The size of a compressed matrix's table of offsets, in whole cache lines.
size_t offset_table_bytes(const PackedMatrix& matrix) {
  return round_up(ceil_div(matrix.outputs, kBlockN) * sizeof(size_t), 64);
}

}  // namespace

void pack_weights(const Kernels& kernels, const void* rows, Dtype type, int first, int count,
                  const PackedMatrix& into) {
  const size_t values = size_t(round_up(into.inputs, kQuantBlock)) * kPanel;
  ScratchBuffer scratch;
  for (int start = first, stop; start < first + count; start = stop) {
    stop = std::min(first + count, (start / kPanel + 1) * kPanel);
    const char* source =
        static_cast<const char*>(rows) + size_t(start - first) * into.inputs * bytes_of(type);
    dispatch_dtype(type, [&](auto from) {
      if (into.bits) {
        float* columns = scratch.floats(values + 2 * values / kQuantBlock);
        transpose_rows<decltype(from)::value>(source, start, stop - start, into.inputs, columns);
        return kernels.matmul.quantize(columns, start, stop - start, into, columns + values);
      }
      dispatch_dtype(into.type, [&](auto to) {
        pack_rows<decltype(from)::value, decltype(to)::value>(source, start, stop - start, into);
      });
    });
  }
}

char* compress_weights(CpuContext& ctx, PackedMatrix& matrix, char* to) {
  const int n_blocks = ceil_div(matrix.outputs, kBlockN);
  auto* offsets = reinterpret_cast<size_t*>(to);
  size_t size = offset_table_bytes(matrix);
  // N blocks go through scratch memory, a few for each thread at a time, since their places depend
  // on the sizes of those before, and may overlap where they are now.
  const size_t slot_bytes = compressed_header_bytes(matrix) + n_block_bytes(matrix);
  const int batch = ctx.pool.size() * std::max<int>(1, (256 << 10) / slot_bytes);
  char* slots = reinterpret_cast<char*>(ctx.shared_scratch.floats(batch * slot_bytes / 4));
  std::vector<size_t> sizes(batch);
  for (int first = 0; first < n_blocks; first += batch) {
    const int count = std::min(batch, n_blocks - first);
    ctx.pool.run(count, [&](int i, int) {
      sizes[i] = ctx.kernels.matmul.compress(matrix, first + i, slots + i * slot_bytes);
    });
    for (int i = 0; i < count; size += sizes[i++]) offsets[first + i] = size;
    ctx.pool.run(count, [&](int i, int) {
      std::copy_n(slots + i * slot_bytes, sizes[i], to + offsets[first + i]);
    });
  }
  matrix.data = to;
  matrix.n_block_offsets = offsets;
  return to + size;
}

size_t compression_slack(const PackedMatrix& matrix) {
  const size_t n_blocks = ceil_div(matrix.outputs, kBlockN);
  return offset_table_bytes(matrix) + n_blocks * compressed_header_bytes(matrix);
}

void embed(CpuContext& ctx, const PackedMatrix& table, const int32_t* input_ids, int vocab_start,
           MatrixView out) {
  ctx.for_each_row(out.rows, (table.bits || table.n_block_offsets ? 8 : 1) * out.width,
                   [&](int row) {
                     const int id = input_ids[row] - vocab_start;
                     if (id >= 0 && id < table.outputs)
                       return read_row(ctx.kernels.matmul, segment_of(table, id), id, out[row]);
                     std::fill_n(out[row], out.width, 0.0f);
                   });
}

int count_n_tasks(const CpuContext& ctx, const PackedMatrix& weight, int rows, int num_matmuls) {
  const int n_blocks = ceil_div(weight.outputs, kBlockN);
  const QuantSpec& spec = segment_of(weight, 0).spec;
  const bool is_groupwise = spec.group_size && spec.fp4 == Fp4::none;
  if (ctx.reads_in_order || is_groupwise || spec.weight_only || rows > kStreamRows) return n_blocks;
  constexpr int kMinTasksPerThread = 2;  // So that a slow thread's tasks can be stolen.
  const int threads = ceil_div(ctx.pool.size(), num_matmuls);
  const int min_tasks = ceil_div(kMinTasksPerThread * ctx.pool.size(), num_matmuls);
  const int tasks = std::max(ceil_div(n_blocks, kMaxStreams), min_tasks);
  return std::min(n_blocks, round_up(tasks, threads));
}

size_t prepared_stride(const CpuContext& ctx, const PackedMatrix& weight) {
  const int words = ctx.kernels.matmul.a_words(weight);
  // An odd number of cache lines, so that a tile's rows fall in different sets of the cache.
  return words ? (ceil_div(words, kPanel) | 1) * kPanel : 0;
}

void linear(CpuContext& ctx, MatrixView x, const PackedMatrix& weight, const float* bias,
            float* out) {
  MatmulArgs args{
      x.data, x.stride, weight, bias, {out, size_t(weight.outputs)}, ctx.reads_in_order};
  if (const size_t stride = prepared_stride(ctx, weight)) {
    float* a = ctx.shared_scratch.floats(x.rows * stride);
    ctx.for_each_row(x.rows, x.width, [&](int row) {
      ctx.kernels.matmul.prepare_a(weight, x[row], a + row * stride);
    });
    args.x = a;
    args.x_stride = stride;
  }
  const int n_tasks = count_n_tasks(ctx, weight, x.rows, 1);
  const RowSplit split(x.rows, 1);
  ctx.pool.run(split.blocks * n_tasks, [&](int task, int) {
    const int first = split.first(task / n_tasks), rows = split.rows(task / n_tasks);
    ctx.kernels.matmul.matmul(args, first, rows, task % n_tasks, n_tasks);
  });
}

}  // namespace stoker
