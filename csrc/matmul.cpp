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
    const int word = i % kQuantBlock / (32 / matrix.bits);
    const int byte = uint8_t(block[4 * (word * kBlockN + channel) + i % 4]);
    if (matrix.bits == 8) {
      out[i] = scale * (byte - 128);
    } else {
      const auto* step_and_offset = reinterpret_cast<const int8_t*>(block) + 16 * kBlockN + channel;
      const int q = (byte >> (i & 4) & 15) - 8;
      out[i] = scale * ((step_and_offset[0] + 128) * q + step_and_offset[kBlockN] * kOffsetUnit);
    }
  }
}

void read_row(const PackedMatrix& matrix, int row, float* out) {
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

// `linear` on the 12-row kernel: packs A, and then multiplies.
void linear_12row(CpuContext& ctx, MatrixView x, const PackedMatrix& weight, const float* bias,
                  float* out) {
  const MatmulKernels& kernels = ctx.kernels.matmul;
  const int tiles = ceil_div(x.rows, k12Rows), m_blocks = ceil_div(tiles, kBlockM / k12Rows);
  std::vector<int> starts(tiles + 1);
  for (int tile = 0; tile <= tiles; ++tile) starts[tile] = int64_t(x.rows) * tile / tiles;
  const size_t stride = x.width;
  float* packed_a = ctx.shared_scratch.floats(x.rows * stride);
  ctx.pool.run(tiles, [&](int tile, int) {
    const int row = starts[tile];
    kernels.pack_a(x[row], x.stride, starts[tile + 1] - row, x.width, packed_a + row * stride);
  });
  // A task takes up to four N blocks, which reuse each slice of A while it is in cache, as long as
  // that leaves enough tasks for the threads.
  const int n_blocks = ceil_div(weight.outputs, kBlockN);
  const int n_blocks_per_task = std::clamp(m_blocks * n_blocks / (16 * ctx.pool.size()), 1, 4);
  const int n_tasks = ceil_div(n_blocks, n_blocks_per_task);
  ctx.pool.run(m_blocks * n_tasks, [&](int i, int thread) {
    const int first = i / n_tasks * tiles / m_blocks, last = (i / n_tasks + 1) * tiles / m_blocks;
    const int n_block = i % n_tasks * n_blocks_per_task;
    kernels.matmul_12row(
        {packed_a, stride, weight, bias, out},
        {&starts[first], last - first, n_block, std::min(n_blocks_per_task, n_blocks - n_block)},
        ctx.thread_scratch[thread].floats(n_blocks_per_task * kBlockM * kBlockN));
  });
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

void embed(CpuContext& ctx, const PackedMatrix& table, const int32_t* input_ids, int vocab_start,
           MatrixView out) {
  ctx.for_each_row(out.rows, (table.bits ? 8 : 1) * out.width, [&](int row) {
    const int id = input_ids[row] - vocab_start;
    if (id >= 0 && id < table.outputs) return read_row(segment_of(table, id), id, out[row]);
    std::fill_n(out[row], out.width, 0.0f);
  });
}

int count_n_tasks(const CpuContext& ctx, const PackedMatrix& weight, int rows, int num_matmuls) {
  const int n_blocks = ceil_div(weight.outputs, kBlockN);
  const PackedMatrix& format = segment_of(weight, 0);
  const bool is_groupwise = format.spec.group_size && format.spec.fp4 == Fp4::none;
  const int stream_rows = format.bits ? kIntegerStreamRows : kFloatStreamRows;
  if (is_groupwise || format.spec.weight_only || rows > stream_rows) return n_blocks;
  constexpr int kMinTasksPerThread = 2;  // So that a slow thread's tasks can be stolen.
  const int threads = ceil_div(ctx.pool.size(), num_matmuls);
  const int min_tasks = ceil_div(kMinTasksPerThread * ctx.pool.size(), num_matmuls);
  const int tasks = std::max(ceil_div(n_blocks, kMaxStreams), min_tasks);
  return std::min(n_blocks, round_up(tasks, threads));
}

void linear(CpuContext& ctx, MatrixView x, const PackedMatrix& weight, const float* bias,
            float* out) {
  const bool is_bf16 = !weight.bits && !weight.segments && weight.type == Dtype::bf16;
  const bool fits_12row = x.rows > 2 * k12Rows && x.width % kPackK == 0;
  if (is_bf16 && fits_12row && ctx.kernels.matmul.matmul_12row) {
    return linear_12row(ctx, x, weight, bias, out);
  }
  MatmulArgs args{x.data, x.stride, weight, bias, out};
  if (const int words = ctx.kernels.matmul.a_words(weight)) {
    // An odd number of cache lines, so that a tile's rows fall in different sets of the cache.
    const size_t stride = (ceil_div(words, kPanel) | 1) * kPanel;
    float* a = ctx.shared_scratch.floats(x.rows * stride);
    ctx.for_each_row(x.rows, x.width, [&](int row) {
      ctx.kernels.matmul.prepare_a(weight, x[row], a + row * stride);
    });
    args.x = a;
    args.x_stride = stride;
  }
  const int n_tasks = count_n_tasks(ctx, weight, x.rows, 1), m_blocks = ceil_div(x.rows, kBlockM);
  const int block_rows = m_blocks ? round_up(ceil_div(x.rows, m_blocks), kMaxTileRows) : 0;
  ctx.pool.run(m_blocks * n_tasks, [&](int task, int) {
    const int first = task / n_tasks * block_rows, rows = std::min(block_rows, x.rows - first);
    if (rows > 0) ctx.kernels.matmul.matmul(args, first, rows, task % n_tasks, n_tasks);
  });
}

}  // namespace stoker
