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

// The part of the layers that lies between two attentions, for some rows of a batch.
class RowBlock {
 public:
  // With a negative `thread`, the block uses them all.
  RowBlock(CpuContext& ctx, int thread, MatrixView x, MatrixView qkv, MatrixView attended,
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
    linear(normalizes ? branch_ : x_, next->qkv, qkv_, [&](int row) {
      finish_row(row);
      if (normalizes) normalize(row, next->attention_norm, branch_);
    });
    if (next->cos_sin.data) for_each_row([&](int row) { apply_rope(row, *next); });
  }

 private:
  void allocate(const EncoderLayer* done, const EncoderLayer* next) {
    size_t a_stride = next ? prepared_stride(ctx_, next->qkv.matrix) : 0;
    if (done) {
      for (const LinearWeights* each : {&done->output, &done->up, &done->down}) {
        a_stride = std::max(a_stride, prepared_stride(ctx_, each->matrix));
      }
    }
    const int rows = x_.rows, up_width = done ? done->up.matrix.outputs : 0;
    prepared_ = scratch_.floats(rows * (a_stride + x_.width + up_width));
    branch_ = {prepared_ + rows * a_stride, rows, x_.width, size_t(x_.width)};
    up_ = {branch_[rows], rows, up_width, size_t(up_width)};
  }

  // From the attention's result to the MLP's, which is left in `branch_`.
  void run_mlp(const EncoderLayer& layer) {
    linear(attended_, layer.output, branch_, [](int) {});
    const auto make_input = [&](int row) {
      add_residual(row, layer, layer.attention_norm);
      if (layer.is_pre_norm) normalize(row, layer.mlp_norm, branch_);
    };
    const Activation* activation = layer.is_gated ? nullptr : &layer.activation;
    linear(layer.is_pre_norm ? branch_ : x_, layer.up, up_, make_input, activation);
    linear(up_, layer.down, branch_, [&](int row) {
      const int width = layer.down.matrix.inputs;
      if (layer.is_gated) {
        kernels_.activate(layer.activation, up_[row], up_[row] + width, width, up_[row]);
      }
    });
  }

  // A matmul. `make_input(row)` first completes each row of `in`, and any `activation` is applied
  // to each tile of the result while that is in the cache.
  template <class MakeInput>
  void linear(MatrixView in, const LinearWeights& weights, MatrixView out, MakeInput make_input,
              const Activation* activation = nullptr) {
    const PackedMatrix& matrix = weights.matrix;
    const MatmulKernels& kernels = ctx_.kernels.matmul;
    const size_t stride = prepared_stride(ctx_, matrix);
    for_each_row([&](int row) {
      make_input(row);
      if (stride) kernels.prepare_a(matrix, in[row], prepared_ + row * stride);
    });
    if (stride) in = {prepared_, in.rows, in.width, stride};
    const MatmulArgs args{in.data, in.stride, matrix, weights.bias, out.data, ctx_.reads_in_order};
    const int n_blocks = ceil_div(matrix.outputs, kBlockN);
    const RowSplit split(in.rows, 1);
    const auto run_task = [&](int task, int) {
      const int first = split.first(task / n_blocks), rows = split.rows(task / n_blocks);
      const int n_block = task % n_blocks, column = n_block * kBlockN;
      kernels.matmul(args, first, rows, n_block, n_blocks);
      for (int row = first; activation && row < first + rows; ++row) {
        float* tile = out[row] + column;
        kernels_.activate(*activation, tile, nullptr, std::min(kBlockN, out.width - column), tile);
      }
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
      kernels_.apply_rope(qkv_[row] + at, cos, cos + pairs, pairs, false);
    }
  }

  CpuContext& ctx_;
  const LayerKernels& kernels_;
  const bool is_parallel_;
  ScratchBuffer& scratch_;
  const MatrixView x_, qkv_, attended_;
  const int32_t* const positions_;
  float* prepared_ = nullptr;
  MatrixView branch_{};  // A sublayer's result, or its normalized input.
  MatrixView up_{};
};

void run_rows(CpuContext& ctx, const EncoderLayer* done, const EncoderLayer* next,
              const int32_t* positions, MatrixView x, MatrixView qkv, MatrixView attended) {
  if (x.rows < kMinRowsPerThread * ctx.pool.size()) {
    return RowBlock(ctx, -1, x, qkv, attended, positions).run(done, next);
  }
  const RowSplit split(x.rows, ctx.pool.size());
  ctx.pool.run(split.blocks, [&](int block, int thread) {
    const int first = split.first(block), rows = split.rows(block);
    const auto part = [&](MatrixView all) {
      return MatrixView{all[first], rows, all.width, all.stride};
    };
    RowBlock(ctx, thread, part(x), part(qkv), part(attended), positions + first).run(done, next);
  });
}

}  // namespace

void encoder_attention(CpuContext& ctx, MatrixView q, MatrixView k, MatrixView v,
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
    const EncoderAttentionTask task{
        spec,   head,  q[start] + at, k[start] + at,   v[start] + at, q.stride,
        length, first, last,          out[start] + at, out.stride,    may_round};
    float* scratch = ctx.thread_scratch[thread].floats(scratch_floats(task));
    ctx.kernels.layers.attend_encoder(task, scratch);
  });
}

void encoder_forward(CpuContext& ctx, const Encoder* encoder, EncoderBatch batch, MatrixView x,
                     MatrixView qkv, MatrixView attended) {
  const auto third = [&](int index) {
    return MatrixView{qkv.data + index * attended.width, qkv.rows, attended.width, qkv.stride};
  };
  const EncoderLayer* done = nullptr;
  for (const EncoderLayer& layer : encoder->layers) {
    run_rows(ctx, done, &layer, batch.positions, x, qkv, attended);
    const PackedMatrix& weights = segment_of(layer.qkv.matrix, 0);
    const bool may_round = weights.bits || weights.type == Dtype::bf16;
    encoder_attention(ctx, third(0), third(1), third(2), layer.attention, batch, may_round,
                      attended);
    done = &layer;
  }
  run_rows(ctx, done, nullptr, batch.positions, x, qkv, attended);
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
