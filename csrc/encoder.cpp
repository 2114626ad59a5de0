// A text encoder's layers as one operation, so that a step returns to Python only once.
//
// Between two attentions no row depends on another. Given enough rows, a thread takes a block of
// them through all of that, in its own cache and without waiting for any other thread. With fewer,
// the threads divide each matmul's outputs. The bits are the same.
#include "encoder.h"

#include <cmath>

#include "matmul.h"

namespace stoker {
namespace {

// Fewer rows than this would not repay every thread reading all the weights.
constexpr int kMinRowsPerThread = 48;
// The most queries of an attention task, which packs the keys for itself.
constexpr int kMaxTaskQueries = 16 * kEncoderQueryRows;

BlockedView row_major(MatrixView view) { return {view.data, view.stride}; }

BlockedView from_row(BlockedView view, int row) {
  return {element_at(view, row, 0), view.row_stride, view.block_stride};
}

// How a layer's queries, keys and values lie in `qkv`. If no head spans two N blocks, each block's
// rows are together, so that both the matmul and the attention go through memory in order.
BlockedView qkv_layout(const EncoderAttentionSpec& spec, MatrixView qkv) {
  if (kBlockN % spec.head_dim || spec.num_heads * spec.head_dim % kBlockN) return row_major(qkv);
  return {qkv.data, kBlockN, size_t(qkv.rows) * kBlockN};
}

// Whether a matrix's input can be prepared a few columns at a time.
bool prepares_by_n_block(const PackedMatrix& matrix) {
  return !matrix.segments && !matrix.spec.act_order && matrix.inputs % kBlockN == 0;
}

// The part of the layers that lies between two attentions, for some rows of a batch.
class RowBlock {
 public:
  // With a negative `thread`, the block uses them all.
  RowBlock(CpuContext& ctx, int thread, MatrixView x, BlockedView qkv, MatrixView attended,
           const int32_t* positions)
      : ctx_(ctx),
        kernels_(ctx.kernels.layers),
        is_parallel_(thread < 0),
        scratch_(is_parallel_ ? ctx.shared_scratch : ctx.thread_scratch[thread]),
        x_(x),
        qkv_(qkv),
        attended_(attended),
        positions_(positions) {}

  // Finishes the layer `done`, and projects the queries, keys and values of `next`. At the two ends
  // of the encoder, one of them is null.
  void run(const EncoderLayer* done, const EncoderLayer* next) {
    allocate(done, next);
    if (done) run_mlp(*done);
    const auto finish_row = [&](int row) {
      if (done) add_residual(row, *done, done->mlp_norm);
    };
    if (!next) return for_each_row(finish_row);
    const bool normalizes = next->is_pre_norm && next->attention_norm.weight;
    const MatrixView a = prepare(normalizes ? branch_ : x_, next->qkv.matrix, [&](int row) {
      finish_row(row);
      if (normalizes) normalize(row, next->attention_norm, branch_);
    });
    linear(a, next->qkv, qkv_);
    if (next->cos_sin.data) for_each_row([&](int row) { apply_rope(row, *next); });
  }

 private:
  void allocate(const EncoderLayer* done, const EncoderLayer* next) {
    size_t a_stride = next ? prepared_stride(ctx_, next->qkv.matrix) : 0, up_stride = 0;
    if (done) {
      for (const LinearWeights* each : {&done->output, &done->up, &done->down}) {
        a_stride = std::max(a_stride, prepared_stride(ctx_, each->matrix));
      }
      const size_t floats = round_up(done->up.matrix.outputs, kPanel) | kPanel;
      up_stride = std::max(floats, prepared_stride(ctx_, done->down.matrix));
    }
    const int rows = x_.rows;
    prepared_ = scratch_.floats(rows * (a_stride + up_stride + x_.width));
    up_ = {prepared_ + rows * a_stride, rows, 0, up_stride};
    branch_ = {up_[rows], rows, x_.width, size_t(x_.width)};
  }

  // From the attention's result to the MLP's, which is left in `branch_`.
  void run_mlp(const EncoderLayer& layer) {
    linear(prepare(attended_, layer.output.matrix, [](int) {}), layer.output, row_major(branch_));
    MatrixView a = prepare(layer.is_pre_norm ? branch_ : x_, layer.up.matrix, [&](int row) {
      add_residual(row, layer, layer.attention_norm);
      if (layer.is_pre_norm) normalize(row, layer.mlp_norm, branch_);
    });
    if (prepares_by_n_block(layer.down.matrix)) {
      a = project_up_fused(a, layer);
    } else {
      linear(a, layer.up, row_major(up_));
      a = prepare(up_, layer.down.matrix, [&, width = layer.down.matrix.inputs](int row) {
        const float* multiplier = layer.is_gated ? up_[row] + width : nullptr;
        kernels_.activate(layer.activation, up_[row], multiplier, width, up_[row]);
      });
    }
    linear(a, layer.down, row_major(branch_));
  }

  // The up projection, each tile of which is activated and prepared for the down projection while
  // it is in the L1 cache. Returns the down projection's A.
  MatrixView project_up_fused(MatrixView a, const EncoderLayer& layer) {
    const MatmulKernels& kernels = ctx_.kernels.matmul;
    const int n_blocks = layer.down.matrix.inputs / kBlockN;
    const int words = kernels.a_words(layer.down.matrix) / n_blocks;
    MatrixView result = up_;
    if (words) result.stride = prepared_stride(ctx_, layer.down.matrix);
    for_each_tile(n_blocks, [&](int first, int rows, int n_block) {
      alignas(64) float tile[kBlockM * kBlockN], second[kBlockM * kBlockN];
      multiply(a, first, rows, layer.up, n_block, {tile, kBlockN, 0});
      if (layer.is_gated)
        multiply(a, first, rows, layer.up, n_blocks + n_block, {second, kBlockN, 0});
      kernels_.activate(layer.activation, tile, layer.is_gated ? second : nullptr, rows * kBlockN,
                        tile);
      if (words) {
        PackedMatrix one_row = layer.down.matrix;  // That takes the whole tile as its input.
        one_row.inputs = rows * kBlockN;
        kernels.prepare_a(one_row, tile, second);
      }
      const int width = words ? words : kBlockN;
      for (int row = 0; row < rows; ++row) {
        std::copy_n((words ? second : tile) + row * width, width,
                    result[first + row] + n_block * width);
      }
    });
    return result;
  }

  // Completes each row of `in` with `make_row`, and returns it in the form that the matrix reads.
  template <class MakeRow>
  MatrixView prepare(MatrixView in, const PackedMatrix& matrix, MakeRow make_row) {
    const size_t stride = prepared_stride(ctx_, matrix);
    for_each_row([&](int row) {
      make_row(row);
      if (stride) ctx_.kernels.matmul.prepare_a(matrix, in[row], prepared_ + row * stride);
    });
    return stride ? MatrixView{prepared_, in.rows, in.width, stride} : in;
  }

  void linear(MatrixView a, const LinearWeights& weights, BlockedView out) {
    for_each_tile(ceil_div(weights.matrix.outputs, kBlockN), [&](int first, int rows, int n_block) {
      multiply(a, first, rows, weights, n_block, from_row(out, first));
    });
  }

  // One tile of a matmul. The result starts at the first row of `out`.
  void multiply(MatrixView a, int first, int rows, const LinearWeights& weights, int n_block,
                BlockedView out) {
    const MatmulArgs args{a[first],     a.stride, weights.matrix,
                          weights.bias, out,      ctx_.reads_in_order};
    ctx_.kernels.matmul.matmul(args, 0, rows, n_block, ceil_div(weights.matrix.outputs, kBlockN));
  }

  // Runs `body(first_row, rows, n_block)` for each tile of a matmul.
  template <class Body>
  void for_each_tile(int n_blocks, const Body& body) {
    const RowSplit split(x_.rows, 1);
    const auto run_task = [&](int task, int) {
      body(split.first(task / n_blocks), split.rows(task / n_blocks), task % n_blocks);
    };
    if (is_parallel_) return ctx_.pool.run(split.blocks * n_blocks, run_task);
    for (int task = 0; task < split.blocks * n_blocks; ++task) run_task(task, 0);
  }

  template <class Body>
  void for_each_row(const Body& body) {
    if (is_parallel_) return ctx_.for_each_row(x_.rows, 4 * x_.width, body);
    for (int row = 0; row < x_.rows; ++row) body(row);
  }

  // Adds a sublayer's result to the residual stream. `norm` is that sublayer's.
  void add_residual(int row, const EncoderLayer& layer, const NormWeights& norm) {
    kernels_.add(x_[row], branch_[row], x_.width, x_[row]);
    if (!layer.is_pre_norm && norm.weight) normalize(row, norm, x_);
  }

  void normalize(int row, const NormWeights& norm, MatrixView out) {
    kernels_.layer_norm(x_[row], norm.weight, norm.bias, norm.eps, x_.width, out[row]);
  }

  void apply_rope(int row, const EncoderLayer& layer) {
    const float* cos = layer.cos_sin[positions_[row]];
    const int pairs = layer.cos_sin.width / 2;
    for (int at = 0; at < 2 * attended_.width; at += layer.attention.head_dim) {
      kernels_.apply_rope(element_at(qkv_, row, at), cos, cos + pairs, pairs, false);
    }
  }

  CpuContext& ctx_;
  const LayerKernels& kernels_;
  const bool is_parallel_;
  ScratchBuffer& scratch_;
  const MatrixView x_;
  const BlockedView qkv_;
  const MatrixView attended_;
  const int32_t* const positions_;
  float* prepared_ = nullptr;
  MatrixView branch_{};  // A sublayer's result, or its normalized input.
  MatrixView up_{};
};

void run_rows(CpuContext& ctx, const EncoderLayer* done, const EncoderLayer* next,
              const int32_t* positions, MatrixView x, BlockedView qkv, MatrixView attended) {
  if (x.rows < kMinRowsPerThread * ctx.pool.size()) {
    return RowBlock(ctx, -1, x, qkv, attended, positions).run(done, next);
  }
  const RowSplit split(x.rows, ctx.pool.size());
  ctx.pool.run(split.blocks, [&](int block, int thread) {
    const int first = split.first(block), rows = split.rows(block);
    const auto part = [&](MatrixView all) {
      return MatrixView{all[first], rows, all.width, all.stride};
    };
    RowBlock(ctx, thread, part(x), from_row(qkv, first), part(attended), positions + first)
        .run(done, next);
  });
}

}  // namespace

void encoder_attention(CpuContext& ctx, BlockedView q, BlockedView k, BlockedView v,
                       EncoderAttentionSpec spec, EncoderBatch batch, bool may_round,
                       MatrixView out) {
  struct Queries {
    int start, length, first, last;
  };
  std::vector<Queries> parts;
  for (int seq = 0; seq < batch.num_seqs; ++seq) {
    const int start = batch.query_start_loc[seq], length = batch.query_start_loc[seq + 1] - start;
    const int size = round_up(ceil_div(length, ceil_div(length, kMaxTaskQueries)), kMaxTileRows);
    for (int first = 0; first < length; first += size) {
      parts.push_back({start, length, first, std::min(length, first + size)});
    }
  }
  ctx.pool.run(parts.size() * spec.num_heads, [&](int index, int thread) {
    const auto [start, length, first, last] = parts[index / spec.num_heads];
    const int head = index % spec.num_heads, at = head * spec.head_dim;
    const ptrdiff_t next_head = element_at(q, 0, at + spec.head_dim) - element_at(q, 0, at);
    const EncoderAttentionTask task{spec,
                                    head,
                                    element_at(q, start, at),
                                    element_at(k, start, at),
                                    element_at(v, start, at),
                                    q.row_stride,
                                    next_head,
                                    length,
                                    first,
                                    last,
                                    out[start] + at,
                                    out.stride,
                                    may_round};
    float* scratch = ctx.thread_scratch[thread].floats(scratch_floats(task));
    ctx.kernels.layers.attend_encoder(task, scratch);
  });
}

void encoder_forward(CpuContext& ctx, const Encoder* encoder, EncoderBatch batch, MatrixView x,
                     MatrixView qkv, MatrixView attended) {
  const EncoderLayer* done = nullptr;
  for (const EncoderLayer& layer : encoder->layers) {
    const BlockedView all = qkv_layout(layer.attention, qkv);
    const auto third = [&](int index) {
      return BlockedView{element_at(all, 0, index * attended.width), all.row_stride,
                         all.block_stride};
    };
    run_rows(ctx, done, &layer, batch.positions, x, all, attended);
    const PackedMatrix& weights = segment_of(layer.qkv.matrix, 0);
    const bool may_round = weights.bits || weights.type == Dtype::bf16;
    encoder_attention(ctx, third(0), third(1), third(2), layer.attention, batch, may_round,
                      attended);
    done = &layer;
  }
  run_rows(ctx, done, nullptr, batch.positions, x, row_major(qkv), attended);
}

void reduce_rows(CpuContext& ctx, Reduction reduction, MatrixView x, const int32_t* starts,
                 const int32_t* stops, MatrixView out) {
  const LayerKernels& kernels = ctx.kernels.layers;
  ctx.for_each_row(out.rows, x.rows / std::max(1, out.rows) * x.width, [&](int index) {
    float* result = out[index];
    std::copy_n(x[starts[index]], x.width, result);
    float total = 1;
    for (int row = starts[index] + 1; row < stops[index]; ++row) {
      if (reduction == Reduction::max) {
        std::transform(result, result + x.width, x[row], result,
                       [](float a, float b) { return a > b || std::isnan(a) ? a : b; });
      } else {
        const float weight = reduction == Reduction::mean ? 1 : row - starts[index] + 1;
        kernels.scale(x[row], weight, result, x.width, result);
        total += weight;
      }
    }
    kernels.scale(result, 1 / total, nullptr, x.width, result);
  });
}

}  // namespace stoker
